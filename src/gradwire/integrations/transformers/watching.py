"""Send a watcher's figures to a `Trainer`'s loggers."""

import copy
from collections.abc import Callable
from typing import Any

from gradwire.integrations.finding_log import log_new_findings
from gradwire.integrations.transformers.library import check_trainer, transformers
from gradwire.selection import Where
from gradwire.torch_compat.patching import wrap
from gradwire.watching import Watcher


def watch_trainer(trainer: Any, where: Where | None = None, *, every: int = 1) -> Watcher:
    """Watch the trainer's model, with its `GradScaler` if it has one.

    At each logging step, each layer's figures go to the loggers of `report_to` and to your own
    callbacks, and a new finding is logged as a warning. The console and `log_history` get only the
    number of findings.

    Args:
        trainer: A `transformers.Trainer`, before `train()`.
        where: The layers, as for `gw.watch`.
        every: Watch one backward in this many.

    Returns:
        The watcher. Removing it also leaves the trainer as it was.
    """
    check_trainer(trainer)
    return _TrainerWatcher(trainer, where, every)


class _TrainerWatcher(Watcher):
    def __init__(self, trainer: Any, where: Where | None, every: int) -> None:
        super().__init__(trainer.model, where, every, trainer.accelerator.scaler, updates=True)
        self._trainer = trainer
        self._logged: set[tuple[str, str]] = set()
        self._undo.callback(wrap(trainer, "log", self._log))

    def _log(self, inner: Callable[..., Any], logs: dict[str, Any], *args: Any, **kw: Any) -> Any:
        if "loss" not in logs:
            return inner(logs, *args, **kw)
        trainer, report = self._trainer, self.report()
        if trainer.is_world_process_zero():
            log_new_findings(report, self._logged)
        layers, count = report.scalars(), "gradwire/findings"
        result = inner(logs | {count: layers.pop(count)}, *args, **kw)
        # Send each layer's figures to every callback but those that print.
        loggers = copy.copy(trainer.callback_handler)
        console = (transformers.PrinterCallback, transformers.ProgressCallback)
        loggers.callbacks = [each for each in loggers.callbacks if not isinstance(each, console)]
        trainer.control = loggers.on_log(trainer.args, trainer.state, trainer.control, layers)
        return result
