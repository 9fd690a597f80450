"""Send a watcher's figures to a `Trainer`'s loggers."""

import copy
from collections.abc import Callable
from typing import Any

from gradwire.integrations.finding_log import log_new_findings
from gradwire.integrations.transformers.library import check_trainer, transformers
from gradwire.selection import Where
from gradwire.torch_compat.patching import wrap
from gradwire.watching import Watcher
from gradwire.watching.alerts import NewFindings, OnFinding


def watch_trainer(
    trainer: Any, where: Where | None = None, *, every: int = 1, on_finding: OnFinding = None
) -> Watcher:
    """Watch the trainer's model, with its `GradScaler` if it has one.

    At each logging step, each layer's figures and the text of each new finding go to the loggers
    of `report_to` and to your own callbacks. A new finding is also logged as a warning. The console
    and `log_history` get only the number of findings.

    Args:
        trainer: A `transformers.Trainer`, before `train()`.
        where: The layers, as for `gw.watch`.
        every: Watch one backward in this many.
        on_finding: As for `gw.watch`.

    Returns:
        The watcher. Removing it also leaves the trainer as it was.
    """
    check_trainer(trainer)
    return _TrainerWatcher(trainer, where, every, on_finding)


class _TrainerWatcher(Watcher):
    def __init__(
        self, trainer: Any, where: Where | None, every: int, on_finding: OnFinding
    ) -> None:
        super().__init__(trainer.model, where, every, trainer.accelerator.scaler, True, on_finding)
        self._trainer, self._new = trainer, NewFindings()
        try:
            self._undo.callback(wrap(trainer, "log", self._log))
        except BaseException:
            self.remove()
            raise

    def _log(self, inner: Callable[..., Any], logs: dict[str, Any], *args: Any, **kw: Any) -> Any:
        # The last log of a run has "train_loss". It gets the findings since the last step's log.
        if "loss" not in logs and "train_loss" not in logs:
            return inner(logs, *args, **kw)
        trainer, report = self._trainer, self.report()
        details: dict[str, float | str] = {}
        if trainer.is_world_process_zero():
            details.update(log_new_findings(report, self._new))
        if "loss" in logs:
            details.update(report.scalars())
            logs = logs | {"gradwire/findings": details.pop("gradwire/findings")}
        result = inner(logs, *args, **kw)
        if details:  # for every callback but those that print
            loggers = copy.copy(trainer.callback_handler)
            console = (transformers.PrinterCallback, transformers.ProgressCallback)
            loggers.callbacks = [c for c in loggers.callbacks if not isinstance(c, console)]
            trainer.control = loggers.on_log(trainer.args, trainer.state, trainer.control, details)
        return result
