"""Bring a ledger to the host, and make a report of it."""

import math

import torch

from gradwire.watching.figures import ABSENT, GradientStats, LayerReport, counted
from gradwire.watching.findings import Evidence, find
from gradwire.watching.findings.non_finite import unfinished
from gradwire.watching.ledger import Ledger
from gradwire.watching.report import Report


def summarize(ledger: Ledger) -> Report:
    """Return the report of what the ledger holds now."""
    with ledger.lock, torch.device("cpu"):
        if ledger.table is None:
            return Report(ledger.model, ledger.steps, None, {}, unfinished(ledger), [], [])
        entries = dict(
            sorted({e.step: e.series for e in (*ledger.history, *ledger.recent)}.items())
        )
        steps = list(entries)
        series = torch.stack([series.cpu().double() for series in entries.values()])
        # Evenly spaced, but for the last.
        shown = sorted({*(entry.step for entry in ledger.history), steps[-1]})
        history = series[[steps.index(step) for step in shown]]
        table, updates = ledger.table.tolist(), series[-1, :, -1].tolist()
        layers = {}
        for layer in (ledger.layers[index] for index in ledger.order):
            index = layer.index
            output, given, parameters = map(_stats, table[index])
            update = None if updates[index] == ABSENT else updates[index]
            dead = _dead_share(ledger, index)
            layers[layer.name] = LayerReport(
                layer.name, layer.type, output, given, parameters, update, dead, history[:, index]
            )
        findings = find(Evidence(ledger, layers, steps, series))
        return Report(
            ledger.model, ledger.steps, steps[-1], layers, findings, _notes(ledger), shown
        )


def _stats(moments: list[float]) -> GradientStats | None:
    squares, peak, zeros, non_finite, count = moments
    if not count:
        return None
    norm = math.sqrt(squares)
    return GradientStats(
        norm, norm / math.sqrt(count), peak, zeros / count, round(non_finite), round(count)
    )


def _dead_share(ledger: Ledger, index: int) -> float | None:
    if index not in ledger.quiet:
        return None
    quiet = ledger.quiet[index]
    return 0.0 if quiet is None else (quiet >= len(ledger.rows[index])).cpu().double().mean().item()


def _notes(ledger: Ledger) -> list[str]:
    notes = []
    if overflows := int(ledger.tally[1]):
        notes.append(
            f"The GradScaler handled an overflow in {counted(overflows, 'watched step')}, "
            "as it does while it looks for its scale."
        )
    if ledger.replaced:
        notes.append(
            f"The module that held '{ledger.replaced[0]}' has left the model, and whatever took "
            "its place is not watched. Call gw.watch after changing the model."
        )
    if ledger.unscaled_half:
        notes.append(
            "Some gradients are fp16. If a GradScaler scales the loss, pass it as scaler=, or the "
            "figures include its scale and its overflows count as findings."
        )
    return notes
