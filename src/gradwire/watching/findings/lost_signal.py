"""Two causes of gradients that vanish: saturated activations, and the range of fp16."""

import math

import torch

from gradwire.watching.figures import Finding, counted
from gradwire.watching.findings.evidence import Evidence, named, names
from gradwire.watching.findings.no_gradient import ROWS, is_expected
from gradwire.watching.layers import LayerInfo
from gradwire.watching.observations import LayerSide

SATURATED = 0.8
"""The share of an activation's outputs that must be in its flat parts, in each recent step."""
UNDERFLOW = 2.0**-19
"""An fp16 gradient whose largest entry is below this has only five bits left."""
USEFUL_SCALE = 1024
"""With a loss scale this large, a tiny gradient is tiny for some other reason."""


def saturated(evidence: Evidence) -> list[Finding]:
    """Report the hidden tanh and sigmoid layers that pass on almost no gradient."""
    history = evidence.history
    shares: dict[int, float] = {}
    for layers, values in history.saturation:
        for index, share in zip(layers, values.tolist(), strict=True):
            shares[index] = min(share, shares.get(index, 1))
    # A sigmoid after the last parameters gives probabilities, which are meant to near 0 and 1.
    weighted = [
        at for at, layer in enumerate(evidence.chain) if layer.index in history.with_parameters
    ]
    found: list[LayerInfo] = []
    for at, layer in enumerate(evidence.chain[: max(weighted, default=0)]):
        arrived = evidence.figures[layer.name].grad_output
        if shares.get(layer.index, 0) >= SATURATED and arrived and arrived.count >= ROWS**2:
            teaches = any(map(evidence.learns, evidence.chain[:at]))
            if (
                teaches
                and not evidence.is_head(layer)
                and layer.index not in history.expected.rewritten
            ):
                found.append(layer)
    if not found:
        return []
    text = (
        f"At least {shares[found[0].index]:.0%} of the outputs of {named(found[0])} lay where it "
        f"has under 5% of its best slope, in {evidence.period}."
    )
    if found[1:]:
        text += f" It is the same in {counted(len(found) - 1, 'later activation')}."
    advice = (
        "Normalize the input, lower the initial weights and biases of the layer before it, or "
        "lower the learning rate."
    )
    return [Finding("saturated", found[0].name, text, advice, names(found))]


def underflow(evidence: Evidence) -> list[Finding]:
    """Report the layers whose fp16 gradients are too small for that type."""
    history = evidence.history
    scale = 1.0 if history.scale is None else float(history.scale)
    if not history.fp16_outputs or scale >= USEFUL_SCALE or not len(evidence.recent):
        return []
    norms, peaks = evidence.largest_norms(LayerSide.GRAD_OUTPUT), {}
    for at, layer in enumerate(evidence.chain):
        stats = evidence.figures[layer.name].grad_output
        if stats and layer.index in history.fp16_outputs and evidence.learns(layer):
            peak = scale * max(stats.max, norms[layer.index] / math.sqrt(stats.count))
            if peak < UNDERFLOW and not is_expected(evidence, at, 1):
                peaks[layer] = peak
    if not peaks:
        return []
    last = list(peaks)[-1]
    # Exact zeros have many causes. They point to fp16 only if they come straight from a tiny loss.
    tiny_loss = evidence.loss is not None and 0 < abs(evidence.loss) < 1e-2
    is_first_hit = not any(map(evidence.learns, evidence.chain[evidence.chain.index(last) + 1 :]))
    if not any(peaks.values()) and not (tiny_loss and is_first_hit):
        return []
    smallest = torch.finfo(torch.float16).smallest_normal * torch.finfo(torch.float16).eps
    text = (
        f"The fp16 gradient that reached {named(last)} had no entry above {peaks[last]:.1e}, and "
        f"fp16 has no number between 0 and {smallest:.0e}."
    )
    if len(peaks) > 1:
        text += f" It is the same in {counted(len(peaks) - 1, 'layer')} before it."
    advice = "Scale the loss with torch.amp.GradScaler, or use bfloat16."
    if history.scale is not None:
        advice = f"The GradScaler's scale is only {scale:g}. Raise it, or use bfloat16."
    return [Finding("underflow", last.name, text, advice, names(list(peaks)))]
