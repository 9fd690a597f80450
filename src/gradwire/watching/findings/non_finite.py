"""Where a NaN or an infinity first arose."""

from gradwire.watching.figures import Finding, counted
from gradwire.watching.findings.evidence import Evidence, named, names
from gradwire.watching.ledger import Ledger
from gradwire.watching.sightings import Side

_SUSPECTS = "a log, square root, power, norm or division at 0"
_CAUSES = {
    Side.INPUT: (
        "The input of {} was already non-finite in the forward",
        "Check the data, and the code that runs just before this layer.",
    ),
    Side.OUTPUT: (
        "The output of {} became non-finite in the forward",
        "Check its weights, and look for an overflow, a log or root of a negative number, or a "
        "division by 0.",
    ),
    Side.GRAD_OUTPUT: (
        "The gradient was first non-finite as it arrived at {}",
        f"Look in the loss, or the code that runs just after this layer, for {_SUSPECTS}.",
    ),
    Side.GRAD_INPUT: (
        "{} got a finite gradient and passed on a non-finite one",
        f"Look in it for {_SUSPECTS}, or an overflow.",
    ),
    Side.PARAM_GRAD: (
        "The gradient was first non-finite in the parameters of {}",
        f"Look at each use of them, penalties included, for {_SUSPECTS}, or an overflow.",
    ),
}


def unfinished(ledger: Ledger) -> list[Finding]:
    """Report a last forward that ended in NaN: many scripts stop there, before the backward."""
    if (place := ledger.forwards.unfinished()) is None:
        return []
    origin, (cause, advice) = ledger.layers[place[0]], _CAUSES[place[1]]
    text = f"{cause.format(named(origin))}, at step {ledger.steps:,}. No backward has followed."
    return [Finding("non_finite", origin.name, text, advice, (origin.name,))]


def find(evidence: Evidence) -> list[Finding]:
    """Report the first watched step with a non-finite gradient that no scaler handled."""
    ledger = evidence.ledger
    step, index, side, *counts = ledger.fault.tolist()
    if step < 0:
        return unfinished(ledger)
    origin = ledger.layers[index]
    others = [layer for layer in evidence.layers if counts[layer.index] and layer is not origin]
    cause, advice = _CAUSES[Side(side)]
    text = f"{cause.format(named(origin))}, at step {step:,}."
    if others:
        text += f" It reached the gradients of {counted(len(others), 'other layer')}."
    if (times := int(ledger.tally[0])) > 1:
        text += f" In all, {times:,} of {ledger.watched:,} watched steps were non-finite."
    if step and ledger.every > 1:
        advice += " A step in between may have spoilt the weights first: run again with every=1."
    return [Finding("non_finite", origin.name, text, advice, names([origin, *others]))]
