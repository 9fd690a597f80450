"""Gradients that shrink or grow by orders of magnitude."""

import itertools
import math

from torch import Tensor

from gradwire.watching.figures import Finding, counted
from gradwire.watching.findings.evidence import Evidence, named, names
from gradwire.watching.layers import LayerInfo
from gradwire.watching.observations import LayerSide

VANISHED = 1e-5
"""A gradient has vanished if its norm is below this share of a later layer's."""
GROWN_BY_DEPTH, GROWN_IN_TIME = 1e4, 1e3
"""The factors of growth that count: from the last layer back, and since the first step."""
LARGE, HUGE = 1e2, 1e5
"""Growth counts only if it ends in a `LARGE` norm. A `HUGE` norm counts however it came about."""
ABRUPT = 1e3
"""If one layer changes the norm by this factor, it is blamed rather than the depth."""

_GROWTH_ADVICE = (
    "Lower the learning rate or the initial weights, normalize, or clip the gradient's norm."
)


def vanishing(evidence: Evidence) -> list[Finding]:
    """Report the layers at the start of the model that next to no gradient reaches.

    It must be all layers up to some depth, since a weak branch beside a strong path, as under
    LayerScale, is by design.
    """
    if not len(evidence.recent):
        return []
    norms = evidence.largest_norms(LayerSide.GRAD_OUTPUT)
    chain = [layer for layer in evidence.chain if norms[layer.index] >= 0]
    # A layer that starts at zero lets little through in its first steps.
    sources = [layer for layer in chain if layer.index not in evidence.zero_initialized]
    sources = [layer for layer in sources if layer.index in evidence.history.with_parameters]
    if not sources:
        return []
    source = max(sources, key=lambda layer: norms[layer.index])
    limit = VANISHED * norms[source.index]
    starved = list(itertools.takewhile(lambda layer: norms[layer.index] < limit, chain))
    affected = [layer for layer in starved if evidence.learns(layer)]
    if not affected or not any(norms[layer.index] for layer in starved):
        return []
    culprit = _layer_to_blame(evidence, chain[: chain.index(source) + 1], norms, -1)
    if culprit is not None and _is_expected(evidence, chain, culprit):
        return []
    worst, now = affected[0], evidence.recent[-1, :, LayerSide.GRAD_OUTPUT].clamp(min=0).tolist()
    text = (
        f"The gradient's norm falls from {now[source.index]:.1e} at {named(source)} to "
        f"{now[worst.index]:.1e} at {named(worst)}, so {counted(len(affected), 'layer')} "
        "with parameters can hardly learn."
    )
    advice = "Add skip connections or normalization, use activations that do not saturate, or "
    advice += "raise the initial weights."
    if culprit is not None:
        text += f" Most of the fall is at {named(culprit)}."
        advice = "Look there for a saturated activation, tiny weights or a small factor."
    return [Finding("vanishing", (culprit or worst).name, text, advice, names(affected))]


def exploding(evidence: Evidence) -> list[Finding]:
    """Report a gradient that grows with depth or with time, or is simply huge, now or ever."""
    worst = evidence.history.worst
    if not evidence.steps or worst is None or evidence.history.fp16_without_scaler:
        return []
    # A run that has diverged may have small gradients again, once its units are dead.
    worst = worst.cpu()
    steps = [(int(worst[-1]), worst[:-2].view(-1, 3)), (evidence.steps[-1], evidence.norms[-1])]
    tests = (test(evidence, *step) for step in steps for test in (_by_depth, _by_size))
    return next(filter(None, tests), [])


def _by_depth(evidence: Evidence, step: int, sides: Tensor) -> list[Finding]:
    norms = sides[:, LayerSide.GRAD_OUTPUT].tolist()
    chain = [layer for layer in evidence.chain if norms[layer.index] > 0]
    weighted = [layer for layer in chain if layer.index in evidence.history.with_parameters]
    if not weighted:
        return []
    last = weighted[-1]
    limit = max(LARGE, GROWN_BY_DEPTH * norms[last.index])
    affected = [
        layer for layer in weighted if norms[layer.index] > limit and evidence.learns(layer)
    ]
    if not affected:
        return []
    worst = max(affected, key=lambda layer: norms[layer.index])
    culprit = _layer_to_blame(evidence, chain[chain.index(worst) : chain.index(last) + 1], norms, 1)
    if culprit is not None and _is_expected(evidence, chain, culprit):
        return []
    text = (
        f"The gradient's norm grows from {norms[last.index]:.1e} at {named(last)} to "
        f"{norms[worst.index]:.1e} at {named(worst)}, at step {step:,}."
    )
    advice = _GROWTH_ADVICE
    if culprit is not None:
        text += f" Most of the growth is at {named(culprit)}."
        advice = "Look there for huge weights, a large factor or a division by a tiny number."
    return [Finding("exploding", (culprit or worst).name, text, advice, names(affected))]


def _by_size(evidence: Evidence, step: int, sides: Tensor) -> list[Finding]:
    now = sides[:, LayerSide.PARAM_GRAD].tolist()
    # The whole model's largest norm, since one layer's may start at zero.
    largest = evidence.norms[:, :, LayerSide.PARAM_GRAD].amax(1).tolist()
    start = next((norm for norm in largest if norm > 0), 0)
    limit = min(HUGE, max(LARGE, GROWN_IN_TIME * start)) if start > 0 else HUGE
    affected = [layer for layer in evidence.chain or evidence.layers if now[layer.index] > limit]
    affected = [
        layer for layer in affected if layer.index not in evidence.history.expected.rewritten
    ]
    if not affected:
        return []
    worst = max(affected, key=lambda layer: now[layer.index])
    text = (
        f"The parameters of {named(worst)} have a gradient of norm {now[worst.index]:.1e} "
        f"at step {step:,}."
    )
    advice = "Check the scale of the data, the loss and the initial weights."
    if 0 < GROWN_IN_TIME * start < now[worst.index]:
        text += f" At the start, no layer's was above {start:.1e}."
        advice = _GROWTH_ADVICE
    return [Finding("exploding", worst.name, text, advice, names(affected))]


def _layer_to_blame(
    evidence: Evidence, chain: list[LayerInfo], norms: list[float], sign: int
) -> LayerInfo | None:
    """Return the layer at which most of the growth (`sign` 1) or of the fall (-1) happens."""
    chain = [layer for layer in chain if norms[layer.index] > 0]
    logs = [math.log(norms[layer.index]) for layer in chain]
    # Take a running maximum from the weaker end, so that a weak side branch is not a jump.
    level = list(itertools.accumulate(logs[::-sign], max))[::-sign]
    changes = [sign * (before - after) for before, after in itertools.pairwise(level)]
    if not changes or (most := max(changes)) < max(math.log(ABRUPT), sum(changes) / 2):
        return None
    at = changes.index(most)
    before, after = chain[at], chain[at + 1]
    # If the later layer passed on what it got, the change is in code between the two.
    figures = evidence.figures[after.name]
    sent, got = figures.grad_input_norm, figures.grad_output_norm
    inside = not sent or not got or not sign * math.log(sent / got) < most / 2
    return after if inside else before


def _is_expected(evidence: Evidence, chain: list[LayerInfo], culprit: LayerInfo) -> bool:
    at = chain.index(culprit)
    beside = chain[max(at - 1, 0) : at + 2]
    return (
        culprit.index in evidence.zero_initialized
        or evidence.share_stopped_on_purpose(beside) > 1 / 2
    )
