"""Faults of the training loop: a missing `step` or `zero_grad`, and a learning rate far off."""

import itertools
from collections.abc import Iterable

from torch import Tensor

from gradwire.watching.figures import ABSENT, Finding, counted
from gradwire.watching.findings.evidence import IF_MEANT, Evidence, named, names
from gradwire.watching.findings.magnitude import LARGE
from gradwire.watching.layers import LayerInfo
from gradwire.watching.observations import LayerSide
from gradwire.watching.optimizers.record import Unstepped, Update

PATIENCE = 12
"""The watched steps for which a layer may stand still before that is a finding."""
DISCARDS = 3
"""How often gradients must be cleared unused. Without that, a missing step is like accumulation."""
LONGEST_ACCUMULATION = 2048
TINY_RATIO, SMALL_RATIO, TINY_RATE = 1e-8, 1e-6, 1e-7
"""A ratio that was always `TINY_RATIO` is a finding. So is a `SMALL_RATIO` under a `TINY_RATE`."""
SUDDEN = 10
"""An update of this ratio is a fault of its own, even if the gradient has exploded too."""


def unstepped(evidence: Evidence) -> list[Finding]:
    """Report the parameters that get gradients, and that nothing moves."""
    record = evidence.history.optimizers
    still = {name: state for name, state in record.unstepped.items() if _stands_still(state)}
    if not still:
        return []
    # Two steps, since the first of a warm-up may move nothing.
    left_out = [n for n, s in still.items() if not s.in_optimizer and _steps_since(s) >= 2]
    if left_out:
        layers = evidence.layers_of(left_out)
        text = (
            f"{_subject(layers)} got gradients for {still[left_out[0]].steps:,} watched steps, but "
            f"no optimizer that has stepped holds '{left_out[0]}'."
        )
        advice = (
            "Give the optimizer these parameters, and make it after any change to the model. "
            f"If they have an optimizer of their own, call its step(). {IF_MEANT}"
        )
        return [Finding("not_in_optimizer", layers[0].name, text, advice, names(layers))]
    # A GradScaler skips the steps whose gradients overflow.
    if not evidence.all_recent_finite:
        return []
    steps, discards = max(state.steps for state in still.values()), int(record.discards)
    idle = not any(map(_steps_since, still.values()))
    if discards < DISCARDS and not (idle and steps >= LONGEST_ACCUMULATION):
        return []
    layers = evidence.layers_of(still)
    text = f"{_subject(layers)} got gradients for {steps:,} watched steps, and did not move."
    if discards:
        text += f" The gradients were cleared {counted(discards, 'time')} with no optimizer step."
    advice = "Call optimizer.step() after backward() and before zero_grad()."
    return [Finding("never_stepped", layers[0].name, text, advice, names(layers))]


def _stands_still(state: Unstepped) -> bool:
    if state.steps < PATIENCE or state.first is None or state.latest is None:
        return False
    return int(state.first[0]) == int(state.latest[0])


def _steps_since(state: Unstepped) -> int:
    """Return how many steps any optimizer took while the parameter stood still."""
    return state.latest[1] - state.first[1] if state.first and state.latest else 0


def not_zeroed(evidence: Evidence) -> list[Finding]:
    """Report the gradients that were kept from one optimizer step to the next, twice running."""
    carryovers = evidence.history.optimizers.carryovers
    times: dict[str, int] = {}
    for parameters, kept in carryovers:
        flags = itertools.repeat(0) if kept is None else kept.tolist()
        for name, flag in zip(parameters, flags, strict=False):
            times[name] = times.get(name, 0) + 1 if flag else 0
    if not (layers := evidence.layers_of(name for name, count in times.items() if count >= 2)):
        return []
    text = (
        f"{_subject(layers)} kept the gradient of one optimizer step until the next, "
        f"{max(times.values())} times running, so each step also applies all the earlier gradients."
    )
    advice = "Call optimizer.zero_grad() once between each two calls of optimizer.step()."
    return [Finding("not_zeroed", layers[0].name, text, advice, names(layers))]


def update_too_large(evidence: Evidence, exploded: bool) -> list[Finding]:
    """Report the first update that was far larger than the weights, and did harm."""
    if (found := evidence.history.optimizers.too_large) is None:
        return []
    ratios, steps, total_norms = found.T.tolist()
    layers = [layer for layer in evidence.innermost_first if ratios[layer.index] > 0]
    if not layers:
        return []
    first = min(layers, key=lambda layer: (steps[layer.index], -ratios[layer.index]))
    ratio = ratios[first.index]
    if exploded and ratio < SUDDEN and total_norms[first.index] > LARGE:
        return []  # the large gradient made the large update
    text = (
        f"After step {int(steps[first.index]):,}, the optimizer changed the parameters of "
        f"{named(first)} by {ratio:.3g} times their norm, and the gradient then grew."
    )
    if layers[1:]:
        text += f" Updates were too large in {counted(len(layers) - 1, 'other layer')} too."
    advice = "Lower the learning rate, or warm it up. A usual update is near 1e-3 of the norm."
    return [Finding("update_too_large", first.name, text, advice, names(layers))]


def update_too_small(evidence: Evidence) -> list[Finding]:
    """Report the layers of one learning rate, if it moves none of them."""
    history, record = evidence.history, evidence.history.optimizers
    updates = list(record.updates)[-PATIENCE:]
    enough = len(updates) >= 3 and history.watched_steps >= PATIENCE and len(evidence.recent)
    if not enough or record.largest_ratios is None:
        return []
    gradients = evidence.largest_norms(LayerSide.PARAM_GRAD)
    ratios, ever = (
        evidence.update_ratios[-PATIENCE:].amax(0).tolist(),
        record.largest_ratios.tolist(),
    )
    groups: dict[float | None, list[LayerInfo]] = {}
    for layer in evidence.innermost_first:
        index = layer.index
        # A weight that starts at zero grows by a large ratio under any learning rate.
        usable = evidence.learns(layer) and index not in evidence.zero_initialized
        if usable and gradients[index] > 0 and ratios[index] != ABSENT:
            groups.setdefault(_settled_rate(updates, index), []).append(layer)
    findings = []
    for rate, layers in groups.items():
        best = max(ratios[layer.index] for layer in layers)
        never_moved = all(ever[layer.index] < TINY_RATIO for layer in layers)
        if rate is not None and (never_moved or (best < SMALL_RATIO and 0 < rate < TINY_RATE)):
            text = (
                f"{_subject(layers)} changed by at most {best:.1e} of the parameters' norm in "
                f"each recent optimizer step, at a learning rate of {rate:.3g}."
            )
            advice = "Raise the learning rate. A usual update is near 1e-3 of the norm."
            if not rate:
                advice = "The schedule starts at 0. Call scheduler.step() after optimizer.step()."
            findings.append(
                Finding("update_too_small", layers[0].name, text, advice, names(layers))
            )
    return findings


def _settled_rate(updates: Iterable[Update], layer: int) -> float | None:
    """Return the layer's learning rate, or `None` if it is unknown, or is low on purpose."""
    rates = [update.rates[layer] for update in updates if layer in update.rates]
    if len(rates) < 3:
        return None
    first, last, initial = map(_number, (rates[0].now, rates[-1].now, rates[-1].initial))
    if not last:  # either a way to freeze, or a warm-up that has not begun
        return 0 if initial and not first else None
    return None if last > first or last < initial / 2 else last


def _number(rate: float | Tensor | None) -> float:
    return 0 if rate is None else float(rate)


def _subject(layers: list[LayerInfo]) -> str:
    others = f" and {counted(len(layers) - 1, 'other layer')}" if layers[1:] else ""
    return named(layers[0]) + others
