"""A report as JSON, and back."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from gradwire.core.errors import GradwireError
from gradwire.watching.figures import (
    ABSENT,
    SERIES,
    Finding,
    GradientStats,
    LayerReport,
    ReportData,
)

VERSION = 1
_SIDES = ("grad_output", "grad_input", "param_grad")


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
        "layers": {name: _layer_dict(layer) for name, layer in report.layers.items()},
    }


def to_json(report: ReportData) -> str:
    """Return the report as strict JSON."""
    return json.dumps(_strict(to_dict(report)), allow_nan=False)


def read(path: Path) -> dict[str, Any]:
    """Return the fields of the report that `to_json` wrote."""
    try:
        data = json.loads(path.read_bytes())
        if (version := data["version"]) != VERSION:
            raise GradwireError(
                f"{str(path)!r} is a report of format {version!r}, and this gradwire reads format "
                f"{VERSION}. Open it with the version of gradwire that wrote it."
            )
        return {
            **{key: data[key] for key in ("model", "steps", "step", "notes", "history_steps")},
            "layers": {name: _layer(name, saved) for name, saved in data["layers"].items()},
            "findings": [
                Finding(f["kind"], f["where"], f["evidence"], f["advice"], tuple(f["layers"]))
                for f in data["findings"]
            ],
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GradwireError(
            f"{str(path)!r} is not a whole gradwire report ({type(error).__name__}: {error}). "
            'Pass a file that report.save("report.json") or `gradwire watch --json` wrote.'
        ) from error


def _layer_dict(layer: LayerReport) -> dict[str, Any]:
    return {
        "type": layer.type,
        **{figure: getattr(layer, figure) for figure in (*SERIES, "dead_share")},
        **{side: (stats := getattr(layer, side)) and asdict(stats) for side in _SIDES},
        "history": layer.history,
    }


def _layer(name: str, saved: dict[str, Any]) -> LayerReport:
    output, given, parameters = (_stats(saved[side]) for side in _SIDES)
    update, dead = (_number(saved[key]) for key in ("update_ratio", "dead_share"))
    rows = [[ABSENT if v is None else _number(v) for v in saved["history"][key]] for key in SERIES]
    series = torch.tensor(rows, dtype=torch.float64, device="cpu").T
    return LayerReport(name, saved["type"], output, given, parameters, update, dead, series)


def _stats(saved: dict[str, Any] | None) -> GradientStats | None:
    if saved is None:
        return None
    return GradientStats(*(_number(saved[field.name]) for field in fields(GradientStats)))


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
