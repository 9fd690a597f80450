"""Find what is wrong with a run's gradients. Each fault is reported once, where it arises."""

from gradwire.watching.figures import Finding
from gradwire.watching.findings import magnitude, no_gradient, non_finite
from gradwire.watching.findings.evidence import Evidence

__all__ = ["Evidence", "find"]


def find(evidence: Evidence) -> list[Finding]:
    """Return the findings, most urgent first."""
    findings = non_finite.find(evidence)
    scale = magnitude.exploding(evidence) or magnitude.vanishing(evidence)
    # A gradient that has underflowed to zero is not reported again as zero or dead.
    explained = {name for f in scale if f.kind == "vanishing" for name in f.layers}
    zeros = [f for f in no_gradient.zero_gradients(evidence) if f.where not in explained]
    return [*findings, *scale, *zeros, *no_gradient.unreached_parameters(evidence)]
