"""Measure the gradient of each row that a `Trainer` trains on."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor

from gradwire.core.arguments import check_name
from gradwire.core.errors import GradwireError, RoutingError
from gradwire.core.handles import Handle
from gradwire.example_gradients import Probe, ProbeBatch
from gradwire.integrations.loss_factor import LossFactors
from gradwire.integrations.probing import Folder, ProbeRun, check_folder
from gradwire.integrations.score_table import Id
from gradwire.integrations.transformers.batches import collating_columns, for_model, setting
from gradwire.integrations.transformers.library import check_trainer, transformers
from gradwire.integrations.transformers.row_ids import (
    NUMBERS,
    TEXT,
    IdCollator,
    dataset_with_ids,
    ids_in,
)
from gradwire.integrations.transformers.trl import trl_trainers
from gradwire.integrations.transformers.unsupported import (
    balancing_advice,
    check_attention,
    check_settings,
)
from gradwire.torch_compat.hf_trainer import check_trainer_names
from gradwire.torch_compat.patching import wrap

_probed: WeakSet[Any] = WeakSet()


class TrainerProbe(Handle):
    """The handle that `probe_trainer` returns.

    Attributes:
        each: This rank's latest batch, with all its figures, for a `TrainerCallback` to read.
        ids: The id of each of that batch's examples.
    """

    def __init__(
        self, trainer: Any, probe: Probe, path: Folder, ids: str | None, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self._run = ProbeRun(probe, trainer.model, check_folder(path), options)
        _check(trainer)
        self._trainer, self._given_column, self._factors = trainer, ids, LossFactors()
        self._main: str = getattr(trainer.model, "main_input_name", "input_ids")
        self._source: Any = None
        self._follow_dataset()
        self.each: ProbeBatch | None = None
        self.ids: list[Id] = []
        with self._undo as undo:
            _probed.add(trainer)
            undo.callback(_probed.discard, trainer)
            trainer.add_callback(callback := _AtTrainBegin(self._begin))
            undo.callback(trainer.pop_callback, callback)
            undo.callback(wrap(trainer, "get_train_dataloader", self._train_loader))
            undo.callback(wrap(trainer, "get_eval_dataloader", self._other_loader))
            undo.callback(wrap(trainer, "get_test_dataloader", self._other_loader))
            undo.callback(wrap(trainer, "training_step", self._step))
            self._undo = undo.pop_all()

    def _follow_dataset(self) -> None:
        if self._source is None or self._source is not self._trainer.train_dataset:
            self._dataset, self._column = dataset_with_ids(self._trainer, self._given_column)
            self._source = self._trainer.train_dataset

    def _begin(self) -> None:
        self._factors = LossFactors()
        self._run.begin(self._trainer.state.global_step)

    def _train_loader(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_dataset()
        trainer, column = self._trainer, self._column
        outer, hidden = partial(IdCollator, column), [column, self._given_column or column]
        with (
            setting(trainer, "train_dataset", self._dataset),
            collating_columns(trainer, {NUMBERS: NUMBERS}, self._main, True, outer, hidden),
        ):
            return inner(*args, **kwargs)

    def _other_loader(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._given_column is None:
            return inner(*args, **kwargs)
        with collating_columns(self._trainer, {}, self._main, False, hidden=[self._given_column]):
            return inner(*args, **kwargs)

    def _step(
        self,
        inner: Callable[..., Any],
        model: Any,
        inputs: MutableMapping[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer, self.each = self._trainer, None
        owners, self.ids = ids_in(inputs)
        given, packed = for_model(inputs, self._main, (NUMBERS, TEXT)), None
        if owners is not None:
            check_attention(trainer.model)
            packed = inputs[self._main], owners
        losses: list[Tensor] = []
        ranks = 1  # what the loss has been multiplied by, to undo DDP's mean

        def usual_loss(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal ranks
            if trainer.args.average_tokens_across_devices:
                ranks = trainer.accelerator.num_processes // trainer.get_tp_size()
            return inner(*args, **kwargs)

        def backward(inner: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
            losses.append(loss.detach())
            each.loss_factor = self._factor(loss, ranks, kwargs)
            return inner(loss, **kwargs)

        undo = ExitStack()
        try:
            undo.callback(wrap(trainer.accelerator, "backward", backward))
            # Only this method scales by the ranks. A subclass's may call it, or may not.
            undo.callback(wrap(transformers.Trainer, "compute_loss", usual_loss))
            step = trainer.state.global_step + 1
            with self._run.batch(step, given, len(self.ids), packed) as each:
                loss = inner(model, given, *args, **kwargs)
        except RoutingError as error:
            if self._run.is_about_mixing(error) and (advice := balancing_advice(trainer)):
                raise RoutingError(f"{error} {advice}") from None
            raise
        finally:
            undo.close()
        if len(losses) != 1:
            raise GradwireError(
                f"training_step called self.accelerator.backward {len(losses)} times, so the rows' "
                "losses are unknown. Call it once, with the whole loss."
            )
        self.each = each
        self._run.record(each, self.ids)
        if trainer.accelerator.sync_gradients:
            self._run.write()
        return loss

    def _factor(self, loss: Tensor, ranks: int, options: dict[str, Any]) -> float:
        """Return the factor of the loss that `Accelerator.backward` runs, without a loss scale."""
        trainer, factor = self._trainer, self._factors.of(loss, ranks)
        if not trainer.is_deepspeed_enabled:
            return factor / int(trainer.accelerator.gradient_accumulation_steps)
        is_divided = options.get("scale_wrt_gas", True)
        return factor / int(trainer.args.gradient_accumulation_steps if is_divided else 1)


class _AtTrainBegin(transformers.TrainerCallback):  # type: ignore[misc]
    """The first moment at which the trainer knows the step that it resumes from."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._function()


def _check(trainer: Any) -> None:
    check_trainer_names(trainer)
    check_settings(trainer)
    if others := trl_trainers(trainer) - {"SFTTrainer"}:
        raise GradwireError(
            f"probe_trainer does not know a row's own loss under TRL's {min(others)}. Subclass it, "
            "and call probe.batch(...) around its training_step."
        )
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise GradwireError(
            "Context and sequence parallelism split a row's gradient among the ranks, so none can "
            "measure it. Use DDP, FSDP2 or DeepSpeed's ZeRO."
        )
    if trainer in _probed:
        raise GradwireError("This trainer already has a probe. Call remove() on that handle first.")


def probe_trainer(
    trainer: Any, probe: Probe, path: Folder = None, *, ids: str | None = None, **options: Any
) -> TrainerProbe:
    """Run each training batch under `probe.batch`, and store each row's figures with its id.

    Figures and `clip` are in terms of a row's own loss, summed over its tokens, whatever the batch
    size, the accumulation and the number of ranks.

    Args:
        trainer: A `transformers.Trainer` or TRL's `SFTTrainer`, before `train()`.
        probe: What `gw.per_example` returned for the trainer's model.
        path: A new folder for Parquet files, or that of the run which is resumed. They have the
            columns `step` and `id`, and those of `norm`, `dot` and `projection` that you ask for.
        ids: A column of integers or strings. By default, a row's id is its place in the dataset.
        options: Those of `probe.batch`, except for `groups`. `dot` may also be a function without
            arguments, which is called before each optimizer step's first batch.

    Returns:
        A handle. Removing it leaves the trainer as it was, and the probe attached.
    """
    check_trainer(trainer)
    if ids is not None:
        check_name(ids, "ids=")
    return TrainerProbe(trainer, probe, path, ids, options)
