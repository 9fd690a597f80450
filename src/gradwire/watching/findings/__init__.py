"""Find what is wrong with a run's gradients. Each fault is reported once, where it arises."""

import math

from gradwire.watching.figures import Finding
from gradwire.watching.findings import (
    lost_signal,
    magnitude,
    no_gradient,
    non_finite,
    training_loop,
)
from gradwire.watching.findings.evidence import Evidence

__all__ = ["Evidence", "find"]


def find(evidence: Evidence) -> list[Finding]:
    """Return the findings, most urgent first."""
    exploded = magnitude.exploding(evidence)
    too_large = training_loop.update_too_large(evidence, bool(exploded))
    saturated = lost_signal.saturated(evidence)
    weak = saturated or lost_signal.underflow(evidence)
    weak = weak or ([] if exploded else magnitude.vanishing(evidence))
    # A gradient that has become zero on its way is not reported again as zero or dead.
    explained = {name for finding in weak for name in finding.layers}
    if saturated:
        order = [layer.name for layer in evidence.chain]
        explained.update(order[: order.index(saturated[0].layers[-1])])
    zeros = [f for f in no_gradient.zero_gradients(evidence) if f.where not in explained]
    if evidence.loss is not None and math.isnan(evidence.loss):  # as when no label counts
        zeros = [finding for finding in zeros if finding.kind != "no_gradient"]
    return [
        *non_finite.find(evidence),
        *too_large,
        *exploded,
        *training_loop.unstepped(evidence),
        *training_loop.not_zeroed(evidence),
        *([] if saturated and too_large else weak),
        *zeros,
        *no_gradient.unreached_parameters(evidence),
        *([] if weak else training_loop.update_too_small(evidence)),
    ]
