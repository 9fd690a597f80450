"""Outputs that depend on silenced entries, yet have no examples for silence to tell apart.

Such a tensor is right if it goes on to meet examples, as a policy's spread does in its loss.
If it never does, the user is reading a value that silence did not reach.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.routing.derived import Derived
from gradwire.routing.plan import MARK

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


def note(tracker: "Tracker", output: Tensor) -> None:
    """Have the batch refuse an output that it could not silence, unless `resolve` sees it."""
    tag = tracker.weight_of(output)
    if isinstance(tag, Derived) and not torch.compiler.is_dynamo_compiling():
        flags = [tracker.plan.silent[region].values for region in tag.silenced]
        if any(f.any() and not f.all() for f in flags):
            refusal = [
                f"An output depends on the silenced parameter {tag.origin.name!r}, but never met "
                f"the batch's examples. If it is computed from a tensor that holds them, {MARK}."
            ]
            tracker.plan.escaped.append(refusal)
            tracker.tag(output, tag._replace(escapes=(*tag.escapes, refusal)))


def resolve(tracker: "Tracker", operands: list[Tensor]) -> None:
    """Withdraw the refusals of the weights that have just met examples."""
    for tag in map(tracker.weight_of, operands) if tracker.plan.escaped else ():
        for refusal in tag.escapes if isinstance(tag, Derived) else ():
            refusal.clear()
