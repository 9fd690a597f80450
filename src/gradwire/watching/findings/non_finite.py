"""Where a NaN or an infinity first arose."""

from gradwire.watching.figures import Finding, counted
from gradwire.watching.findings.evidence import MASKED_LABELS, Evidence, named, names
from gradwire.watching.history import History
from gradwire.watching.observations import LayerSide

_SUSPECTS = "a log, square root, power, norm or division at 0"
_CAUSES = {
    LayerSide.INPUT: (
        "The input of {} was already non-finite in the forward",
        "Check the data, and the code that runs just before this layer.",
    ),
    LayerSide.OUTPUT: (
        "The output of {} became non-finite in the forward",
        "Check its weights, and look for an overflow, a log or root of a negative number, or a "
        "division by 0.",
    ),
    LayerSide.GRAD_OUTPUT: (
        "The gradient was first non-finite as it arrived at {}",
        f"Look in the loss, or the code that runs just after this layer, for {_SUSPECTS}.",
    ),
    LayerSide.GRAD_INPUT: (
        "{} got a finite gradient and passed on a non-finite one",
        f"Look in it for {_SUSPECTS}, or an overflow.",
    ),
    LayerSide.PARAM_GRAD: (
        "The gradient was first non-finite in the parameters of {}",
        f"Look at each use of them, penalties included, for {_SUSPECTS}, or an overflow.",
    ),
    LayerSide.LOSS: (
        "The loss that follows {} was not finite",
        f"{MASKED_LABELS} Otherwise look in the loss for {_SUSPECTS} or below, or an overflow.",
    ),
}


def in_last_forward(history: History) -> list[Finding]:
    """Report a last forward that ended in NaN, since many scripts then skip the backward."""
    if (place := history.forwards.unfinished()) is None:
        return []
    origin, (cause, advice) = history.layers[place[0]], _CAUSES[place[1]]
    text = f"{cause.format(named(origin))}, at step {history.steps:,}. No backward has followed."
    return [Finding("non_finite", origin.name, text, advice, (origin.name,))]


def find(evidence: Evidence) -> list[Finding]:
    """Report the first watched step with a non-finite loss or gradient that no scaler handled."""
    history = evidence.history
    step, index, side, *counts = history.first_non_finite.tolist()
    if step < 0:
        return in_last_forward(history)
    origin = history.layers[index]
    others = [layer for layer in evidence.layers if counts[layer.index] and layer is not origin]
    cause, advice = _CAUSES[LayerSide(side)]
    text = f"{cause.format(named(origin))}, at step {step:,}."
    if others:
        text += f" It reached the gradients of {counted(len(others), 'other layer')}."
    if (times := int(history.non_finite_steps[0])) > 1:
        text += f" In all, {times:,} of {history.watched_steps:,} watched steps were non-finite."
    if step and history.every > 1:
        advice += " A step in between may have spoilt the weights first: run again with every=1."
    return [Finding("non_finite", origin.name, text, advice, names([origin, *others]))]
