"""Run an op on several copies of a weight as if it had run once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.ops.norms import RUNNING
from gradwire.routing.follow import RULES
from gradwire.routing.follow.pointwise import RANDOM
from gradwire.routing.follow.products import ATTENTION
from gradwire.routing.follow.rows import replaced, tensors_in
from gradwire.routing.sites import Conditions, functional

if TYPE_CHECKING:
    pass


def _noise_first(func: Any) -> Callable[..., Any]:
    """Draw a dropout mask once for all the copies."""
    noise: list[Tensor] = []

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not noise:
            noise.append(func(torch.ones_like(x), *args, **kwargs))
        return x * noise[0]

    return run


def repeatable(func: Any, call: Call, in_place: bool) -> Callable[[Any, Any], Any]:
    """Return a way to run the op several times with the same draws and one set of side effects."""
    name = call.name.removesuffix("_")
    if name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout") and call.args:
        if call.get(1, "p", 0.5) and call.get(2, "training", call.kwargs.get("train", True)):
            func, in_place = _noise_first(func), False
        name = "mul"
    unknown = name not in RULES and not torch.compiler.is_dynamo_compiling()
    drawing = name in RANDOM and (name != ATTENTION or call.get(4, "dropout_p"))
    device = tensors_in(call.args, call.kwargs)[0].device
    conditions = Conditions.now(device, bool(unknown or drawing))
    stats = 1 if name.startswith("F.") else 3
    buffers = (
        [call.get(stats, "running_mean"), call.get(stats + 1, "running_var")]
        if name in RUNNING
        else []
    )
    runs: list[bool] = []

    def run(args: Any, kwargs: Any) -> Any:
        if runs:
            conditions.rewind()
            if buffers:
                args, kwargs = replaced(
                    (args, kwargs), lambda t: t.clone() if any(t is b for b in buffers) else t
                )
        runs.append(True)
        return functional(func, in_place, args, kwargs)

    return run
