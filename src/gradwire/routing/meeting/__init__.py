"""Run an op in which weights meet examples: the place where a region's weights apply.

The op gets the weights detached, so autograd computes the whole input gradient and nothing else.
Each function returns `None` if the examples prove to be an unfounded guess.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradwire.ops import Call, parse
from gradwire.routing.follow.pointwise import BROADCASTING, broadcasting
from gradwire.routing.follow.products import ATTENTION, attention
from gradwire.routing.meeting.layer import layer_use
from gradwire.routing.meeting.rerun import rerun_use
from gradwire.routing.meeting.spread import spread_use

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


_SCALAR_OPERAND = ("masked_fill", "fill", "fake_quantize_per_tensor_affine")


def meet(tracker: Tracker, func: Any, call: Call, in_place: bool) -> tuple[Any] | None:
    """Return `(the op's result,)`, tagged."""
    layer = parse(call.name, call.args, call.kwargs)
    if layer is not None and tracker.rows_of(layer.x) is not None:
        weight, bias = tracker.weight_of(layer.weight), tracker.weight_of(layer.bias)
        plain = tracker.rows_of(layer.weight) is None and tracker.rows_of(layer.bias) is None
        if plain and (weight is not None or bias is not None):
            return layer_use(tracker, call, layer, weight, bias)
    name = call.name.removesuffix("_")
    if "out" not in call.kwargs and name not in _SCALAR_OPERAND:
        if name in BROADCASTING or name in ("copy", "broadcast_tensors"):
            return spread_use(
                tracker, func, call, in_place, broadcasting(call, None, tracker.rows_of)
            )
        if name == ATTENTION:
            return spread_use(tracker, func, call, False, attention(call, None, tracker.rows_of))
    return rerun_use(tracker, func, call, in_place)
