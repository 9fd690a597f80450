"""The callback that measures each row's gradient under Lightning's `Trainer`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from gradwire.core.arguments import bad_argument, brief, check_name
from gradwire.core.errors import GradwireError
from gradwire.core.extras import require
from gradwire.example_gradients import Probe, ProbeBatch
from gradwire.integrations.probing import Folder, ProbeRun, as_id, by_example, check_folder
from gradwire.integrations.route_sources import read, unsupported_parallelism
from gradwire.integrations.score_table import Id
from gradwire.torch_compat.patching import wrap

pl: Any = require("lightning.pytorch", "lightning")


class ProbeCallback(pl.Callback):  # type: ignore[misc]
    """Run each `training_step` under `probe.batch`, and store each row's figures with its id.

    Figures and `clip` are in terms of the loss as `training_step` returns it, whatever the
    accumulation. Return a sum, and they are those of each row's own loss.

    Args:
        probe: What `gw.per_example` returned, for the module or a model in it. Or a function that
            makes one from the module, for each `fit`: use that if the model is built in
            `configure_model`, or the strategy spawns processes.
        path: A folder for Parquet files, as for `probe_trainer`.
        ids: A key of the batch, or a function of the batch, that gives an integer or a string for
            each row; or, if rows are packed, an integer for each token. `path` needs it.
        options: As for `probe_trainer`.

    Attributes:
        each: This rank's latest batch, with all its figures, from `on_train_batch_end` on.
        ids: The id of each of that batch's examples.
    """

    def __init__(
        self,
        probe: Probe | Callable[[Any], Probe],
        path: Folder = None,
        *,
        ids: str | Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(probe, nn.Module) or not (isinstance(probe, Probe) or callable(probe)):
            expected = "what gw.per_example returned, or a function that returns that"
            raise bad_argument(probe, "ProbeCallback's probe", expected)
        if ids is None and path is not None:
            raise GradwireError(
                "Lightning's batches do not say which rows they hold. Give ids= a key of the "
                "batch, or a function of it."
            )
        if ids is not None and not callable(ids):
            check_name(ids, "ids=")
        self._given, self._folder, self._source = probe, check_folder(path), ids
        self._options, self._undo = options, ExitStack()
        self._steps_written, self._has_backward = 0, False
        self.each: ProbeBatch | None = None
        self.ids: list[Id] = []

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._given, Probe):
            raise GradwireError(
                "A probe cannot be copied to a spawned process. In its place, give ProbeCallback "
                "a top-level function that takes the module and returns gw.per_example(...)."
            )
        return vars(self) | {"each": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy, pl.strategies.FSDPStrategy):
            raise unsupported_parallelism("FSDPStrategy")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not earlier: only now is the step known from which the trainer resumes.
        probe = self._given if isinstance(self._given, Probe) else self._given(pl_module)
        if probe is not self._given and isinstance(probe, Probe):
            self._undo.callback(probe.remove)
        self._run = ProbeRun(probe, pl_module, self._folder, self._options)
        self._undo.callback(delattr, self, "_run")
        self._run.begin(trainer.global_step)
        self._steps_written = trainer.global_step

        def step(inner: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
            packed, self._has_backward = self._read_ids(batch), False
            count = None if self._source is None else len(self.ids)
            with self._run.batch(trainer.global_step + 1, batch, count, packed) as self.each:
                self.each.loss_factor = _loss_factor(trainer)
                return inner(batch, *args, **kwargs)

        # The strategy's method runs outside DDP and torch.compile, as the module's does not.
        self._undo.callback(wrap(trainer.strategy, "training_step", step))

    def _read_ids(self, batch: Any) -> tuple[Tensor, Tensor] | None:
        """Set `ids`. If lines are packed, return their tokens and the example of each."""
        if self._source is None:
            return None
        found, owners = read(self._source, batch), None
        if isinstance(found, Tensor) and found.ndim == 2:
            has_tokens = isinstance(batch, Mapping) and "input_ids" in batch
            owners, found = by_example(batch if has_tokens else {}, found)
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, list | tuple):
            raise GradwireError(f"ids= gave {brief(found)}. Give an id for each row of the batch.")
        self.ids = [as_id(one) for one in found]
        return None if owners is None else (batch["input_ids"], owners)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._has_backward = True

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._has_backward and self.each is not None:  # `training_step` may return `None`
            self._run.record(self.each, self.ids)
        self._has_backward = False
        if trainer.global_step != self._steps_written:
            self._steps_written = trainer.global_step
            self._run.write()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.write()  # under manual optimization, the last batches may have had no step
        self._undo.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._undo.close()


def _loss_factor(trainer: Any) -> float:
    """Return what Lightning multiplies a returned loss by, without a loss scale."""
    is_automatic = trainer.lightning_module.automatic_optimization
    divisor: int = trainer.accumulate_grad_batches if is_automatic else 1
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):  # whose engine divides again
        divisor *= trainer.strategy.model.gradient_accumulation_steps()
    return 1 / divisor
