"""Layers and units that get no gradient, or one of exactly zero."""

import itertools

from gradwire.watching.figures import Finding, counted
from gradwire.watching.findings.evidence import Evidence, named, names
from gradwire.watching.layers import Layer, enclosing
from gradwire.watching.ledger import RECENT
from gradwire.watching.sightings import Side

DEAD = 0.7
"""The share of dead units that is a finding. A deep ReLU net starts with up to half of them."""
ROWS = 16
"""The fewest examples or positions from which a unit can be called dead."""
SPARSE_ROWS = 2
"""Where the live units fire at a rate p, it takes this many over p squared."""
WAKING_UPDATES, WAKING_STEPS = 5, 100
"""How long a layer that starts at zero may keep the gradient from the layers before it."""

_REVIVE = (
    "Lower the learning rate, check the layer's bias and the scale of its input, or use an "
    "activation with a slope on both sides, such as GELU or LeakyReLU."
)
_IF_MEANT = "If that is meant, set requires_grad_(False) or use gw.freeze."


def zeros(evidence: Evidence) -> list[Finding]:
    """Report layers whose output gradient is zero, in most units or in all."""
    if not len(evidence.recent):
        return []
    norms = evidence.largest(Side.GRAD_OUTPUT)
    weighted = [
        (position, layer)
        for position, layer in enumerate(evidence.chain)
        if layer.index in evidence.weighted and norms[layer.index] >= 0
    ]
    findings = []
    for silent, group in itertools.groupby(weighted, lambda item: norms[item[1].index] == 0):
        run = list(group)
        if silent:  # the last of the run cuts the others off
            findings += _all_zero(evidence, run[-1][0], [layer for _, layer in run])
        else:
            # A loss may well read only some of a last layer's units.
            inner = [at for at, _ in run if at != weighted[-1][0]]
            inner = [at for at in inner if not evidence.is_head(evidence.chain[at])]
            findings += [finding for at in inner for finding in _mostly_dead(evidence, at)]
    return findings


def _is_meant(evidence: Evidence, position: int, share: float) -> bool:
    """Whether rules, holds, routes or a zero start account for this share of silent units."""
    layers = [evidence.chain[position], *evidence.onward(position)]
    return share - evidence.deliberate(layers) < DEAD or _is_waking(evidence, position)


def _has_had_its_chances(evidence: Evidence, layer: Layer) -> bool:
    """A trained ReLU layer may be so sparse that most of its units sit a short input out."""
    figures, rows = evidence.figures[layer.name], sum(evidence.ledger.rows[layer.index])
    density = 1 - figures.grad_output.zero_share if figures.grad_output else 1
    live = 1 - (figures.dead_share or 0)
    return rows >= ROWS and rows * density**2 >= SPARSE_ROWS * live**2


def _mostly_dead(evidence: Evidence, position: int) -> list[Finding]:
    layer, onward = evidence.chain[position], evidence.onward(position)
    share = evidence.figures[layer.name].dead_share or 0
    if share < DEAD or not evidence.learns(layer) or not _has_had_its_chances(evidence, layer):
        return []
    # A norm passes its own dead units on to the layer before it.
    shared = "Norm" in onward[0].type and evidence.figures[onward[0].name].dead_share == share
    if shared or _is_meant(evidence, position, share):
        return []
    text = f"{share:.0%} of the units of {named(layer)} got no gradient in {evidence.span()}."
    return [Finding("dead_units", layer.name, text + _behind(onward), _REVIVE, (layer.name,))]


def _all_zero(evidence: Evidence, position: int, run: list[Layer]) -> list[Finding]:
    layer, onward = run[-1], evidence.onward(position)
    victims = [other for other in run if evidence.learns(other)]
    if not victims or _is_meant(evidence, position, 1):
        return []
    cut_off = ""
    if others := len(run) - 1:
        cut_off = f" That cuts off {counted(others, 'layer')} before it."
    # Dead units also feed zeros to the next layer, whose weights then get no gradient.
    passing = [o for o in onward if evidence.figures[o.name].grad_input_norm]
    fed = evidence.figures[onward[-1].name].param_grad if onward else None
    stopped = any(o.activation and evidence.figures[o.name].grad_output_norm for o in onward)
    if layer.unit_axis is not None and (stopped or (passing and fed and fed.zero_share >= 0.5)):
        text = f"No unit of {named(layer)} got any gradient in {evidence.span()}."
        text += _behind(onward) + cut_off
        return [Finding("dead_units", layer.name, text, _REVIVE, names(victims))]
    text = f"The gradient that reached {named(layer)} was exactly zero in {evidence.span()}."
    advice = (
        "Check what follows for all-zero weights, a factor of 0, a flat op such as round, sign "
    )
    advice += "or clamp, or a loss that is at its floor."
    return [Finding("no_gradient", layer.name, text + cut_off, advice, names(victims))]


def _behind(onward: list[Layer]) -> str:
    activation = next((layer for layer in onward if layer.activation), None)
    return "" if activation is None else f" They feed {named(activation)}."


def _is_waking(evidence: Evidence, position: int) -> bool:
    """Whether a weight that starts at zero, as LoRA's does, may still be in the way."""
    ledger = evidence.ledger
    waking = evidence.waking
    if ledger.updates >= WAKING_UPDATES or ledger.steps >= WAKING_STEPS:
        # A routed one may not have had its turn yet.
        routed = {module for name in ledger.intent.routed for module in enclosing(name)}
        waking = {index for index in waking if ledger.layers[index].name in routed}
    name = evidence.chain[position].name
    later = {layer.index for layer in evidence.chain[position + 1 :]}
    around = [layer for layer in evidence.layers if layer.holds(name) and layer.name != name]
    return bool(waking & {*later, *(layer.index for layer in around)})


def absent(evidence: Evidence) -> list[Finding]:
    """Report trainable parameters that autograd did not reach."""
    ledger = evidence.ledger
    by_name = {layer.name: layer for layer in evidence.layers}
    lost: dict[Layer, list[str]] = {}
    reached: set[str] = set()
    for name, steps in ledger.missing.items():
        if steps < min(ledger.checked, RECENT):
            reached.update(enclosing(name))
        else:
            owner = next(outer for outer in enclosing(name) if outer in by_name)
            lost.setdefault(by_name[owner], []).append(name)
    findings = [
        _partly(evidence, layer, parameters)
        for layer, parameters in lost.items()
        if layer.name in reached
    ]
    whole = [layer for layer in evidence.layers if layer in lost and layer.name not in reached]
    ran = [layer for layer in whole if layer.index in ledger.called]
    idle = [layer for layer in whole if layer.index not in ledger.called]
    return [*_cut(evidence, ran), *_unused(evidence, idle, reached), *findings]


def _partly(evidence: Evidence, layer: Layer, parameters: list[str]) -> Finding:
    listed = ", ".join(f"'{name}'" for name in parameters[:3])
    more = f" and {len(parameters) - 3} more" if len(parameters) > 3 else ""
    text = f"In {named(layer)}, {listed}{more} got no gradient in {evidence.span()}."
    advice = f"Look for a parameter that the forward does not use, or detaches. {_IF_MEANT}"
    return Finding("no_gradient", layer.name, text, advice, (layer.name,))


def _cut(evidence: Evidence, lost: list[Layer]) -> list[Finding]:
    """Report each stretch of layers that ran in vain, at the one nearest to the cut."""
    findings = []
    ran = [layer for layer in evidence.layers if layer.index in evidence.ledger.called]
    learning = [layer for layer in ran if evidence.learns(layer)]
    for is_lost, group in itertools.groupby(learning, set(lost).__contains__):
        run = list(group)
        if not is_lost:
            continue
        text = f"{named(run[-1])} ran, but no gradient reached its parameters in {evidence.span()}."
        if len(run) > 1:
            text += f" The same goes for {counted(len(run) - 1, 'layer')} before it."
        advice = (
            "Check what follows for detach(), no_grad, .data or a new tensor, or an output that "
            f"the loss does not use. {_IF_MEANT}"
        )
        findings.append(Finding("no_gradient", run[-1].name, text, advice, names(run)))
    return findings


def _unused(evidence: Evidence, lost: list[Layer], reached: set[str]) -> list[Finding]:
    """Report each branch that never ran, under its outermost name."""
    ledger = evidence.ledger
    busy = reached | {n for i in ledger.called for n in enclosing(f"{ledger.layers[i].name}.")}
    branches: dict[str, list[Layer]] = {}
    for layer in lost:
        idle = [name for name in enclosing(layer.name) if name and name not in busy]
        branches.setdefault(idle[-1] if idle else layer.name, []).append(layer)
    findings = []
    for name, layers in branches.items():
        alone = len(layers) == 1
        subject = named(layers[0]) if alone else f"'{name}', with {len(layers)} layers,"
        text = f"{subject} was not seen to run, and got no gradient in {evidence.span()}."
        advice = f"Call it in the forward, or delete it. {_IF_MEANT}"
        where = layers[0].name if alone else name
        findings.append(Finding("no_gradient", where, text, advice, names(layers)))
    return findings
