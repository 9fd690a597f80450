"""What the `with` block of any batch does as it begins and ends, a router's or a probe's."""

import warnings

from gradwire.core.errors import GradwireWarning, RoutingError
from gradwire.parameter_uses.attachment import ModelAttachment
from gradwire.tracking.mark_examples import MARKED_AHEAD
from gradwire.tracking.mode import TrackingMode
from gradwire.tracking.state import BatchState


def tag_marked_ahead(mode: TrackingMode, batch: BatchState) -> None:
    """Tag the tensors that `gw.mark_examples` got before the block."""
    for tensor, tag in list(MARKED_AHEAD.items()) if MARKED_AHEAD else ():
        batch.sizes.add_possible(tag)
        if mode.tags.get(tensor) is None:
            mode.tags.set(tensor, tag)


def check_batch(attachment: ModelAttachment, batch: BatchState, without_forward: str) -> None:
    """Check a block that has ended without an error. `without_forward` says what that means."""
    if added := attachment.follow_model():
        raise RoutingError(
            f"Parameter {added[0]!r} was added to the model inside a batch, which has not seen its "
            "uses. Zero the gradients, and change the model before the batch."
        )
    batch.checks.check_assumptions(in_backward=False)
    if batch.has_uses:
        batch.sizes.check()
    elif not batch.has_forward:
        warnings.warn(
            f"This batch saw no forward of the model, so {without_forward}. A batch binds to the "
            "forward, not to the backward: call the model inside the block.",
            GradwireWarning,
            stacklevel=3,
        )
