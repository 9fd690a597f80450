"""Copy a watcher's history to the CPU, and make a report of it."""

import math

import torch

from gradwire.watching.figures import ABSENT, GradientStats, LayerReport, counted
from gradwire.watching.findings import Evidence, find
from gradwire.watching.findings.non_finite import in_last_forward
from gradwire.watching.history import History
from gradwire.watching.report import Report


def summarize(history: History) -> Report:
    """Return the report of what the history holds now."""
    with history.lock, torch.device("cpu"):
        if history.table is None:
            return Report(history.model, history.steps, None, {}, in_last_forward(history), [], [])
        entries = dict(
            sorted({e.step: e.series for e in (*history.sampled, *history.recent)}.items())
        )
        steps = list(entries)
        series = torch.stack([series.cpu().double() for series in entries.values()])
        # Show the evenly spaced steps, and the last one.
        shown = sorted({*(entry.step for entry in history.sampled), steps[-1]})
        shown_series = series[[steps.index(step) for step in shown]]
        table, updates = history.table.tolist(), series[-1, :, -1].tolist()
        layers = {}
        for layer in (history.layers[index] for index in history.order):
            index = layer.index
            output, given, parameters = map(_stats, table[index])
            update = None if updates[index] == ABSENT else updates[index]
            dead = _dead_share(history, index)
            layers[layer.name] = LayerReport(
                layer.name,
                layer.type,
                output,
                given,
                parameters,
                update,
                dead,
                shown_series[:, index],
            )
        findings = find(Evidence(history, layers, steps, series))
        return Report(
            history.model, history.steps, steps[-1], layers, findings, _notes(history), shown
        )


def _stats(moments: list[float]) -> GradientStats | None:
    squares, peak, zeros, non_finite, count = moments
    if not count:
        return None
    norm = math.sqrt(squares)
    return GradientStats(
        norm, norm / math.sqrt(count), peak, zeros / count, round(non_finite), round(count)
    )


def _dead_share(history: History, index: int) -> float | None:
    if index not in history.steps_without_gradient:
        return None
    quiet = history.steps_without_gradient[index]
    return (
        0.0 if quiet is None else (quiet >= len(history.rows[index])).cpu().double().mean().item()
    )


def _notes(history: History) -> list[str]:
    notes = []
    if overflows := int(history.non_finite_steps[1]):
        notes.append(
            f"The GradScaler handled an overflow in {counted(overflows, 'watched step')}, "
            "as it does while it looks for its scale."
        )
    if history.replaced:
        notes.append(
            f"The module that held '{history.replaced[0]}' has left the model, and whatever took "
            "its place is not watched. Call gw.watch after changing the model."
        )
    if history.fp16_without_scaler:
        notes.append(
            "Some gradients are fp16. If a GradScaler scales the loss, pass it as scaler=, or the "
            "figures include its scale and its overflows count as findings."
        )
    return notes
