"""Follow examples and token positions through ops.

A rule says how an op's operands reach its result. An op with no rule loses the examples: routing
then refuses, and never guesses from shapes. To add an op, add its name to a file's `RULES`.
"""

from typing import Any

from gradwire.ops import Call
from gradwire.routing.follow import (
    composed,
    indexing,
    layers,
    movers,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
)
from gradwire.routing.follow.links import Link, Rule
from gradwire.routing.follow.rows import RowsOf, tensors_in

_FAMILIES = (indexing, layers, movers, pointwise, products, recurrent, reductions, shapes)
RULES: dict[str, Rule] = {
    name: rule for family in (*_FAMILIES, composed) for name, rule in family.RULES.items()
}


def unknown(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    """The rule of every other op."""
    return [(t, None) for t in tensors_in(call.args, call.kwargs)]
