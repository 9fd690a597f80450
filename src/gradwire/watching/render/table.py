"""The heading and the table that every renderer shows."""

from dataclasses import dataclass

from gradwire.watching.figures import (
    GradientStats,
    LayerReport,
    ReportData,
    counted,
    label,
    number,
    printable,
)

BRIEF = ("layer", "type", "grad out", "grad in", "grad param", "zeros", "update")
SIDES = ("output gradient", "input gradient", "parameter gradient")  # for the HTML template
STATS = ("norm", "RMS", "max", "zeros", "non-finite")


@dataclass(frozen=True)
class TableRow:
    """One layer, with the kinds of the findings that point at it."""

    layer: LayerReport
    kinds: str
    affected: bool

    @property
    def name(self) -> str:
        return label(self.layer.name)

    def brief(self) -> list[str]:
        """Return the cells under `BRIEF`."""
        layer = self.layer
        norms = (layer.grad_output_norm, layer.grad_input_norm, layer.param_grad_norm)
        zeros = share(layer.grad_output.zero_share if layer.grad_output else None)
        return [
            self.name,
            printable(layer.type),
            *map(number, norms),
            zeros,
            number(layer.update_ratio),
        ]

    def full(self) -> list[list[str]]:
        """Return the cells under `STATS` for each side, then the update and the dead units."""
        layer = self.layer
        sides = (layer.grad_output, layer.grad_input, layer.param_grad)
        return [*map(_cells, sides), [number(layer.update_ratio), share(layer.dead_share)]]


def _cells(stats: GradientStats | None) -> list[str]:
    if stats is None:
        return ["-"] * len(STATS)
    sizes = map(number, (stats.norm, stats.rms, stats.max))
    return [*sizes, share(stats.zero_share), f"{stats.non_finite:,}"]


def share(value: float | None) -> str:
    """Format a share, so that 0% and 100% mean exactly none and all."""
    if value is None:
        return "-"
    if 0 < value < 0.01:
        return "<1%"
    return ">99%" if 0.99 < value < 1 else f"{value:.0%}"


def rows(report: ReportData) -> list[TableRow]:
    """Return a row for each layer."""
    kinds: dict[str, dict[str, None]] = {}
    for finding in report.findings:
        # A finding may name a container, which has no row of its own.
        name = finding.where if finding.where in report.layers else finding.layers[0]
        kinds.setdefault(name, {})[finding.kind] = None
    affected = {name for finding in report.findings for name in finding.layers}
    return [
        TableRow(layer, printable(", ".join(kinds.get(name, ()))), name in affected)
        for name, layer in report.layers.items()
    ]


def heading(report: ReportData) -> str:
    """Return the first line: the model, and the step that is shown."""
    model = printable(report.model)
    if report.step is None:
        return f"{model}: no backward pass has been watched yet"
    return (
        f"{model}: gradient norms of {counted(len(report.layers), 'layer')} "
        f"at step {report.step:,} ({counted(report.steps, 'step')} so far)"
    )


def totals(report: ReportData) -> str:
    """Return the line under the heading: the counts of steps, and the total norm."""
    parts = [f"{report.steps:,} backward pass{'' if report.steps == 1 else 'es'}"]
    if report.optimizer_steps is not None:
        parts.append(counted(report.optimizer_steps, "optimizer step"))
    if report.total_grad_norm is not None:
        parts.append(f"total gradient norm {number(report.total_grad_norm)}")
    return ", ".join(parts)


def verdict(report: ReportData) -> str:
    """Return the line that counts the findings."""
    return counted(len(report.findings), "finding") if report.findings else "No findings"
