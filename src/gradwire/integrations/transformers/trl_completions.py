"""Route the completions of TRL's `GRPOTrainer` and `RLOOTrainer`.

They generate many completions at once, then shuffle them and train on them over several steps. So
each completion's route is fixed as it is scored, and travels in the trainer's own buffer.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.integrations.collating import row_value
from gradwire.integrations.route_sources import RouteSources, Source, label_of, read
from gradwire.integrations.transformers.trl_generation import (
    GENERATE,
    Generation,
    check_generation_names,
)
from gradwire.routing import Router, Split
from gradwire.routing.batch import follow_rows_of
from gradwire.routing.labels import Routes
from gradwire.torch_compat.patching import wrap

_WEIGHTS, _SILENCE, _OLD = "gradwire weights: ", "gradwire silence: ", "gradwire old: "
"""The beginnings of our keys in the buffer. TRL passes over keys that it does not know."""


class CompletionRouting:
    """Wraps a trainer's generation and its loss, until `undo` closes.

    `columns` has the source of each key that `routes` reads.
    """

    def __init__(
        self,
        trainer: Any,
        routing: Router | Split,
        routes: RouteSources,
        columns: Mapping[str, Source],
        undo: ExitStack,
    ) -> None:
        check_generation_names(trainer)
        if trainer.args.remove_unused_columns and any(isinstance(s, str) for s in columns.values()):
            raise RoutingError(
                f"{type(trainer).__name__} would drop the routing columns. Leave "
                "remove_unused_columns=False, which is its default."
            )
        self._trainer, self._routing = trainer, routing
        self._routes, self._columns = routes, columns
        self._router = routing.router if isinstance(routing, Split) else routing
        undo.callback(wrap(trainer, GENERATE, self._generate))
        undo.callback(wrap(trainer, "compute_loss", self._loss))

    def _generate(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._trainer.model.training:
            return inner(*args, **kwargs)
        scored = Generation(self._trainer, functools.partial(inner, *args, **kwargs))
        values = {key: _values(source, key, scored.rows) for key, source in self._columns.items()}
        weights, silence = routes = self._routes.routes(self._routing, values)
        added = _keyed(_WEIGHTS, weights) | _keyed(_SILENCE, silence)
        # This does not ask whether any flag is set, since sharded ranks must all run the model.
        if silence:
            _check_sampler(self._trainer.args)
            added |= _keyed(_OLD, scored.old_log_probs(functools.partial(self._run, routes)))
        return scored.batch | added

    def _loss(
        self, inner: Callable[..., Any], model: Any, inputs: dict[str, Any], *args: Any, **kw: Any
    ) -> Any:
        if not self._trainer.model.training:
            return inner(model, inputs, *args, **kw)
        inputs = dict(inputs)  # the buffer keeps its own for the next iteration
        weights, silence, old = (_pop(start, inputs) for start in (_WEIGHTS, _SILENCE, _OLD))
        if not weights:
            raise RoutingError(
                "These completions have no routes: they were generated before route_trainer was "
                "called, or a subclass has dropped keys of the batch. Route a new trainer, and "
                "keep all keys."
            )
        for key, values in old.items():  # the trainer has trimmed the padding of its own
            inputs[key] = values[:, : inputs[key].shape[1]] if values.ndim == 2 else values
        return self._run((weights, silence), inputs, lambda: inner(model, inputs, *args, **kw))

    def _run(self, routes: Routes, data: Any, forward: Callable[[], Any]) -> Any:
        """Run a forward that takes its rows from `data`, which has one for each route."""
        with self._router.batch(routes[0], silence=routes[1]) as batch:
            follow_rows_of(batch, data)
            return forward()


def _values(source: Source, key: str, rows: list[dict[str, Any]]) -> Tensor:
    label = label_of(key, source)
    values = [row_value(read(source, row), label) for row in rows]
    if any(value.ndim for value in values):
        raise RoutingError(f"{label!r} is a list for one completion. Give one value for each.")
    return torch.stack([value.cpu() for value in values])


def _keyed(start: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Make tensors, which the trainer can shuffle and split. One number stays one number."""
    return {
        start + name: torch.tensor(value, dtype=torch.float64, device="cpu")
        if isinstance(value, float)
        else torch.as_tensor(value)
        for name, value in values.items()
    }


def _pop(start: str, inputs: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(start): inputs.pop(k) for k in list(inputs) if k.startswith(start)}


def _check_sampler(args: Any) -> None:
    """vLLM's log-probabilities are those of the whole model, and cannot be computed again."""
    for name, off in (
        ("vllm_importance_sampling_correction", False),
        ("off_policy_mask_threshold", None),
    ):
        if args.use_vllm and getattr(args, name, off) is not off:
            raise RoutingError(
                f"Under vLLM, {name} would take the effect of a silenced region for an error of "
                f"sampling, and drop those completions. Set {name}={off}."
            )
