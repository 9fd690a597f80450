"""From a run's figures to what is wrong with it. Each fault is named once, where it arises."""

from gradwire.watching.figures import Finding
from gradwire.watching.findings import flow, non_finite, silence
from gradwire.watching.findings.evidence import Evidence

__all__ = ["Evidence", "find"]


def find(evidence: Evidence) -> list[Finding]:
    """Return the findings, most urgent first."""
    findings = non_finite.find(evidence)
    scale = flow.exploding(evidence) or flow.vanishing(evidence)
    # A gradient that has underflowed to zero is not also cut or dead.
    explained = {name for f in scale if f.kind == "vanishing" for name in f.layers}
    zeros = [f for f in silence.zeros(evidence) if f.where not in explained]
    return [*findings, *scale, *zeros, *silence.absent(evidence)]
