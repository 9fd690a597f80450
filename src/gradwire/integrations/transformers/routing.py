"""Route each batch of a `Trainer` by columns of its dataset."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any
from weakref import WeakSet

from gradwire.core.arguments import check_name
from gradwire.core.errors import RoutingError
from gradwire.core.handles import Handle
from gradwire.engine.mark_examples import mark_examples
from gradwire.integrations.documents import by_document, is_packed
from gradwire.integrations.route_sources import (
    RouteSources,
    Source,
    Sources,
    read,
    summary_scalars,
)
from gradwire.integrations.transformers.batches import collating_columns, for_model
from gradwire.integrations.transformers.library import check_trainer
from gradwire.integrations.transformers.trl import answers_per_row, generates, prepare_trl
from gradwire.integrations.transformers.trl_completions import CompletionRouting
from gradwire.integrations.transformers.unsupported import (
    balancing_advice,
    check_attention,
    check_settings,
)
from gradwire.routing import Router, Split
from gradwire.routing.batch import follow_rows_of
from gradwire.torch_compat.hf_trainer import check_trainer_names
from gradwire.torch_compat.patching import wrap
from gradwire.tracking.tags import MIXING_ADVICE

_routed: WeakSet[Any] = WeakSet()


def route_trainer(
    trainer: Any,
    router: Router | Split,
    weights: Sources = None,
    *,
    silence: Sources = None,
    forget: Source | Sources = None,
    retain: Source | None = None,
    tokens: str | None = None,
) -> Handle:
    """Run each training batch under `router.batch`, with weights from the dataset.

    Each weight, flag or label is a column's name, a function of a dataset row, or one number. A
    row's value is a number, or a list with one for each token. Evaluation runs the whole model.
    The router's summary joins the trainer's logs.

    Under TRL's `GRPOTrainer` and `RLOOTrainer`, each completion is a row and has one value. It has
    the dataset's columns, `prompt`, `completion` and `completion_ids`.

    Args:
        trainer: A `transformers.Trainer`, such as TRL's `SFTTrainer` or `GRPOTrainer`, before
            `train()`.
        router: What `gw.route`, `gw.isolate` or `gw.isolate_each` returned for the trainer's model.
        weights: With `gw.route`: each region's weights.
        silence: With `gw.route`: some regions' silence flags.
        forget: With `gw.isolate`: what teaches the region alone. With `gw.isolate_each`: a dict of
            those, by region.
        retain: With either: what teaches the rest, and computes without the regions.
        tokens: The input that the lists line up with, if not the model's main one. For
            `"decoder_input_ids"`, give one value for each of the row's `labels`.

    Returns:
        A handle. Removing it leaves the trainer as it was, and the router attached.
    """
    check_trainer(trainer)
    if tokens is not None:
        check_name(tokens, "tokens=", RoutingError)
    return _TrainerRouting(trainer, router, RouteSources(weights, silence, forget, retain), tokens)


class _TrainerRouting(Handle):
    def __init__(
        self, trainer: Any, routing: Router | Split, routes: RouteSources, tokens: str | None
    ) -> None:
        super().__init__()
        self._router = routes.check(routing, trainer.model)
        check_trainer_names(trainer)
        check_settings(trainer)
        if trainer in _routed:
            raise RoutingError(
                "This trainer is already routed. Call remove() on that handle first."
            )
        self._trainer, self._routing, self._routes = trainer, routing, routes
        self._main: str = getattr(trainer.model, "main_input_name", "input_ids")
        self._tokens = tokens or self._main
        self._summary: dict[str, float] = {}
        self._columns = routes.move_to_columns()
        _routed.add(trainer)
        self._undo.callback(_routed.discard, trainer)
        methods: list[tuple[str, Callable[..., Any]]] = []
        try:
            allows_mixing = self._router._attachment.model.allow_mixing
            prepare_trl(trainer, self._columns, allows_mixing, self._undo)
            if generates(trainer):
                CompletionRouting(trainer, routing, routes, self._columns, self._undo)
            else:
                methods += [
                    ("get_train_dataloader", partial(self._loader, True)),
                    ("get_eval_dataloader", partial(self._loader, False)),
                    ("get_test_dataloader", partial(self._loader, False)),
                    ("training_step", self._routed_step),
                ]
            for method, around in [*methods, ("training_step", self._step), ("log", self._log)]:
                self._undo.callback(wrap(trainer, method, around))
        except BaseException:
            self.remove()
            raise

    def _loader(self, training: bool, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with collating_columns(self._trainer, self._columns, self._tokens, training):
            return inner(*args, **kwargs)

    def _routed_step(
        self,
        inner: Callable[..., Any],
        model: Any,
        inputs: MutableMapping[str, Any],
        *args: Any,
        **kw: Any,
    ) -> Any:
        if not self._columns.keys() <= inputs.keys():
            raise RoutingError(
                "The batch did not come through the trainer's data_collator, so it has no routes. "
                "In get_train_dataloader, collate with self.data_collator."
            )
        of = None if self._tokens == self._main else read(self._tokens, inputs)
        owners, values = None, dict(inputs)
        given = for_model(inputs, self._main, self._columns)
        if self._columns and is_packed(inputs):
            check_attention(self._trainer.model)
            owners, values = by_document(inputs, list(self._columns))
        with self._routes.batch(self._routing, values, of, answers_per_row(self._trainer)) as batch:
            if owners is not None:
                mark_examples(inputs[self._main], 0, tokens=1, owners=owners)
            follow_rows_of(batch, given if owners is None else None)
            return inner(model, given, *args, **kw)

    def _step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a whole training step, and keep its summary if that will be logged."""
        try:
            loss = inner(*args, **kwargs)
        except RoutingError as error:
            if MIXING_ADVICE in str(error) and (advice := balancing_advice(self._trainer)):
                raise RoutingError(f"{error} {advice}") from None
            raise
        scaler = self._trainer.accelerator.scaler
        self._summary = summary_scalars(self._router, scaler) if _will_log(self._trainer) else {}
        return loss

    def _log(self, inner: Callable[..., Any], logs: dict[str, Any], *args: Any, **kw: Any) -> Any:
        return inner(logs | self._summary if "loss" in logs else logs, *args, **kw)


def _will_log(trainer: Any) -> bool:
    """Whether this backward completes a gradient whose step may be logged.

    The trainer clears gradients before it logs, so the summary has to be taken in advance.
    """
    state, accumulation = trainer.state, trainer.accelerator.gradient_state
    step, strategy = state.global_step + 1, trainer.args.logging_strategy
    # The trainer reads a step's batches ahead, and may have run a loader without a length out.
    ends_epoch = accumulation.end_of_dataloader or not accumulation.in_dataloader
    return bool(accumulation.sync_gradients) and (
        step in (1, state.max_steps)
        or (strategy == "steps" and step % state.logging_steps == 0)
        or (strategy == "epoch" and ends_epoch)
    )
