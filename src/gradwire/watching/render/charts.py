"""The page's charts, as Plotly figures."""

import html
import math
from typing import Any

from gradwire.core.extras import require
from gradwire.selection.where import enclosing
from gradwire.watching.figures import ReportData, label
from gradwire.watching.render.table import rows

_NORMS = {
    "grad_output_norm": ("output gradient", "#2563eb"),
    "grad_input_norm": ("input gradient", "#94a3b8"),
    "param_grad_norm": ("parameter gradient", "#d97706"),
}
_RED = "#dc2626"
_TICKS = 24  # the most layer names that fit along an axis
_LINES = 64  # the most update ratios in one chart; of more layers, an even sample is drawn
_NAME_LENGTH = 30
_DECADES = 12  # the widest span of the colour scale


def norms_by_depth(report: ReportData) -> Any:
    """Return each layer's norms by depth, in the last step in which all were finite, if any."""
    go = require("plotly.graph_objects", "watch")
    names = [_text(name) for name in report.layers]
    histories = [layer.history for layer in report.layers.values()]
    finite = (
        at
        for at in reversed(range(len(report.history_steps)))
        if not any(_zero_or_non_finite(history[key][at]) for history in histories for key in _NORMS)
    )
    shown, few = next(finite, -1), len(names) < 200
    figure = go.Figure()
    for key, (title, colour) in _NORMS.items():
        values = [history[key][shown] for history in histories]
        figure.add_scatter(
            y=[None if _log(value) is None else value for value in values],
            name=title,
            text=names,
            mode="lines+markers" if key == "grad_output_norm" and few else "markers",
            marker={"color": colour, "size": 6 if few else 3},
            line={"width": 1.5},
            hovertemplate="%{text}<br>%{y:.3e}",
        )
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
    style = {"color": _RED, "width": 1, "dash": "dot"}
    faulty = [at for at, row in enumerate(rows(report)) if row.kinds]
    figure.update_layout(shapes=[{**line, "x0": at, "x1": at, "line": style} for at in faulty])
    figure.update_xaxes(**_ticks(report), tickangle=-40, range=[-0.5, len(names) - 0.5])
    axis = f"L2 norm at step {report.history_steps[shown]:,}"
    figure.update_yaxes(type="log", tickformat=".0e", title=axis)
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    return _finish(figure, 420).update_layout(legend=legend, margin={"l": 110})


def norms_over_time(report: ReportData) -> Any:
    """Return a heat map by layer and step, with buttons that choose the norm."""
    go = require("plotly.graph_objects", "watch")
    histories = [layer.history for layer in report.layers.values()]
    shared = {"x": report.history_steps, "hoverongaps": False}
    figure = go.Figure()
    for i, key in enumerate(_NORMS):
        logs = [[_log(value) for value in history[key]] for history in histories]
        known = [value for row in logs for value in row if value is not None] or [0.0]
        # A few extreme cells must not flatten all the others into one colour.
        middle = sorted(known)[len(known) // 2]
        figure.add_heatmap(
            z=logs,
            zmin=max(min(known), middle - _DECADES),
            zmax=min(max(known), middle + _DECADES),
            colorscale="Viridis",
            colorbar={"title": "log10", "thickness": 12},
            hovertemplate="step %{x}<br>%{y}<br>log10 norm: %{z}<extra></extra>",
            visible=i == 0,
            **shared,
        )
        figure.add_heatmap(
            z=[[_zero_or_non_finite(value) for value in history[key]] for history in histories],
            zmin=0,
            zmax=1,
            colorscale=[[0, "#cbd5e1"], [1, _RED]],
            showscale=False,
            hovertemplate="step %{x}<br>%{y}<extra></extra>",
            visible=i == 0,
            **shared,
        )
    figure.update_traces(y=[_text(name) for name in report.layers])
    buttons = [
        {
            "label": title,
            "method": "restyle",
            "args": [{"visible": [j // 2 == i for j in range(6)]}],
        }
        for i, (title, _) in enumerate(_NORMS.values())
    ]
    menu = {"type": "buttons", "direction": "right", "xanchor": "left", "yanchor": "bottom"}
    figure.update_layout(updatemenus=[{**menu, "x": 0, "y": 1.01, "buttons": buttons}])
    figure.update_xaxes(type="category", title="step", nticks=16, showgrid=False)
    figure.update_yaxes(**_ticks(report), type="category", autorange="reversed", showgrid=False)
    return _finish(figure, 140 + min(480, 18 * len(histories)))


def has_trends(report: ReportData) -> bool:
    """Whether `trends` has anything to draw."""
    updated = any(layer.update_ratio is not None for layer in report.layers.values())
    return updated or any(report.total_grad_norm_history)


def trends(report: ReportData) -> Any:
    """Return the total gradient norm and, beside it, each layer's update ratio, by step."""
    titles = ("total gradient norm", "update ratio of each layer")
    figure = require("plotly.subplots", "watch").make_subplots(1, 2, subplot_titles=titles)

    def draw(values: list[float | None], name: str, column: int, colour: str) -> None:
        figure.add_scatter(
            x=report.history_steps,
            y=[None if _log(value) is None else value for value in values],
            name=name,
            mode="lines" if sum(map(bool, values)) > 1 else "markers",
            line={"width": 1.5, "color": colour},
            connectgaps=column == 2,  # not every backward is followed by an update
            hovertemplate="step %{x}<br>%{y:.3e}",
            hoverlabel={"namelength": -1},
            row=1,
            col=column,
        )

    draw(report.total_grad_norm_history, "total", 1, _NORMS["param_grad_norm"][1])
    ratios = {name: layer.history["update_ratio"] for name, layer in report.layers.items()}
    updated = [name for name, values in ratios.items() if any(values)]
    affected = {name for finding in report.findings for name in finding.layers[:1]}
    for at, name in enumerate(updated):
        if name in affected or at % math.ceil(len(updated) / _LINES) == 0:
            draw(ratios[name], _text(name), 2, _RED if name in affected else "rgba(37,99,235,0.45)")
    figure.update_xaxes(title="step")
    figure.update_yaxes(type="log", exponentformat="e")
    return _finish(figure, 280).update_layout(showlegend=False)


def _log(value: float | None) -> float | None:
    return round(math.log10(value), 2) if value and math.isfinite(value) else None


def _zero_or_non_finite(value: float | None) -> int | None:
    """Return 0 for a zero and 1 for a non-finite norm: neither has a logarithm."""
    return None if value is None or _log(value) is not None else int(value != 0)


def _text(name: str) -> str:
    return html.escape(label(name), quote=False)  # Plotly reads tags in its labels


def _ticks(report: ReportData) -> dict[str, Any]:
    names = list(report.layers)
    positions = list(range(0, len(names), math.ceil(len(names) / _TICKS)))
    # Drop a prefix that all the names share, such as "model.layers.".
    shared = (m for m in enclosing(names[0]) if all(n.startswith(f"{m}.") for n in names))
    start = len(prefix) + 1 if (prefix := next(shared, "")) and len(names) > _TICKS else 0
    cuts = [max(start, len(name) - _NAME_LENGTH) for name in names]
    labels = [_text(f"…{n[cut:]}" if cut else n) for n, cut in zip(names, cuts, strict=True)]
    return {"tickvals": positions, "ticktext": [labels[i] for i in positions], "automargin": True}


def _finish(figure: Any, height: int) -> Any:
    margin = {"l": 10, "r": 10, "t": 50, "b": 10}
    return figure.update_layout(template="plotly_white", height=height, margin=margin)
