"""A report as JSON, and back."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradwire.core.arguments import brief
from gradwire.core.errors import GradwireError
from gradwire.watching.figures import (
    ABSENT,
    SERIES,
    Finding,
    GradientStats,
    LayerReport,
    ReportData,
)

VERSION = 2
"""Format 2 added `optimizer_steps`, `total_grad_norm` and `total_grad_norm_history`."""
_SIDES = ("grad_output", "grad_input", "param_grad")
T = TypeVar("T")


def to_dict(report: ReportData) -> dict[str, Any]:
    """Return the report as dicts, lists, strings and numbers."""
    return {
        "version": VERSION,
        "model": report.model,
        "steps": report.steps,
        "step": report.step,
        "findings": [
            {**asdict(finding), "layers": list(finding.layers), "message": finding.message}
            for finding in report.findings
        ],
        "notes": list(report.notes),
        "history_steps": list(report.history_steps),
        "optimizer_steps": report.optimizer_steps,
        "total_grad_norm": report.total_grad_norm,
        "total_grad_norm_history": list(report.total_grad_norm_history),
        "layers": {name: _layer_dict(layer) for name, layer in report.layers.items()},
    }


def to_json(report: ReportData) -> str:
    """Return the report as strict JSON."""
    return json.dumps(_strict(to_dict(report)), allow_nan=False)


def read(path: Path) -> dict[str, Any]:
    """Return the fields of the report that `to_json` wrote."""
    what = "report"
    try:
        with path.open("rb") as file:
            # A checkpoint of many gigabytes is refused without being read.
            if not (start := file.read(64)).lstrip().startswith(b"{"):
                raise ValueError("no JSON object")
            data = json.loads(start + file.read())
        if (version := _typed(data["version"], int)) not in (1, VERSION):
            raise GradwireError(
                f"{str(path)!r} is a report of format {brief(version)}, and this gradwire reads "
                f"formats up to {VERSION}. Open it with the version of gradwire that wrote it."
            )
        what = f"report of format {version}"
        return _fields(data, version)
    except OSError as error:
        raise _UnreadableError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise GradwireError(
            f"{str(path)!r} is not a whole gradwire {what} ({error!r:.80}). "
            'Pass a file that report.save("report.json") or `gradwire watch --json` wrote.'
        ) from error


class _UnreadableError(GradwireError, FileNotFoundError):
    """A report's file cannot be opened. Callers may catch it as either of its bases."""


def _fields(data: dict[str, Any], version: int) -> dict[str, Any]:
    """Check every value, so that a damaged file fails here and not when it is shown."""
    steps = _list_of(data["history_steps"], int)
    saved_layers = _typed(data["layers"], dict)
    layers = {name: _layer(name, saved, len(steps)) for name, saved in saved_layers.items()}
    step = None if data["step"] is None else _typed(data["step"], int)
    if step is not None and not (steps and layers):
        raise ValueError("a step has no figures")
    found = {
        "model": _typed(data["model"], str),
        "steps": _typed(data["steps"], int),
        "step": step,
        "notes": _list_of(data["notes"], str),
        "history_steps": steps,
        "layers": layers,
        "findings": [_finding(saved) for saved in _list_of(data["findings"], dict)],
    }
    if version >= 2:
        count = data["optimizer_steps"]
        found["optimizer_steps"] = None if count is None else _typed(count, int)
        found["total_grad_norm"] = _optional(data["total_grad_norm"])
        totals = _typed(data["total_grad_norm_history"], list)
        found["total_grad_norm_history"] = _history(totals, len(steps)) if totals else []
    return found


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind or not isinstance(value, kind):
        raise TypeError(f"{brief(value)} is no {kind.__name__}")
    return value


def _list_of(values: object, kind: type[T]) -> list[T]:
    return [_typed(value, kind) for value in _typed(values, list)]


def _finding(saved: dict[str, Any]) -> Finding:
    texts: list[Any] = [_typed(saved[key], str) for key in ("kind", "where", "evidence", "advice")]
    if not (layers := tuple(_list_of(saved["layers"], str))):
        raise ValueError("a finding has no layer")
    return Finding(texts[0], texts[1], texts[2], texts[3], layers)


def _layer_dict(layer: LayerReport) -> dict[str, Any]:
    return {
        "type": layer.type,
        **{figure: getattr(layer, figure) for figure in (*SERIES, "dead_share")},
        **{side: (stats := getattr(layer, side)) and asdict(stats) for side in _SIDES},
        "history": layer.history,
    }


def _layer(name: str, saved: dict[str, Any], length: int) -> LayerReport:
    output, given, parameters = (_stats(saved[side]) for side in _SIDES)
    update, dead = (_optional(saved[key]) for key in ("update_ratio", "dead_share"))
    histories = (_history(saved["history"][key], length) for key in SERIES)
    rows = [[ABSENT if value is None else value for value in values] for values in histories]
    series = torch.tensor(rows, dtype=torch.float64, device="cpu").T
    kind = _typed(saved["type"], str)
    return LayerReport(name, kind, output, given, parameters, update, dead, series)


def _history(values: object, length: int) -> list[float | None]:
    if len(found := [_optional(value) for value in _typed(values, list)]) != length:
        raise ValueError("a history has the wrong length")
    return found


def _stats(saved: dict[str, Any] | None) -> GradientStats | None:
    if saved is None:
        return None
    norm, rms, peak, zeros = (_number(saved[key]) for key in ("norm", "rms", "max", "zero_share"))
    non_finite, count = (_typed(saved[key], int) for key in ("non_finite", "count"))
    return GradientStats(norm, rms, peak, zeros, non_finite, count)


def _optional(value: Any) -> float | None:
    return None if value is None else _number(value)


def _number(value: Any) -> float:
    if (number := float(value)) < 0:
        raise ValueError("a figure is negative")
    return number


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
