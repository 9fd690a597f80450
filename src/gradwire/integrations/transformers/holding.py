"""Keep a hold's state in a `Trainer`'s checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gradwire.core.errors import GradwireError
from gradwire.core.handles import Handle
from gradwire.holding import Hold
from gradwire.integrations.transformers.library import check_trainer, transformers
from gradwire.torch_compat.patching import wrap


def checkpoint_hold(trainer: Any, hold: Hold, name: str = "hold") -> Handle:
    """Save a hold with the model, and load it on resuming and with the best model.

    A hold works under a `Trainer` without this. Use it to save a region that `update` has
    changed, or the original values that removing an ablation puts back.

    Args:
        trainer: A `transformers.Trainer`, before `train()`.
        hold: What `gw.freeze`, `gw.prune` or `gw.ablate` returned.
        name: The file is `gradwire_<name>.pt`, beside the weights. Give each hold its own.
    """
    check_trainer(trainer)
    return _HoldCheckpoints(trainer, hold, f"gradwire_{name}.pt")


class _HoldCheckpoints(Handle):
    def __init__(self, trainer: Any, hold: Hold, file: str) -> None:
        super().__init__()
        hold.state_dict()  # a removed hold should fail now, not at the first checkpoint
        self._trainer, self._hold, self._file = trainer, hold, file
        self._undo.callback(wrap(trainer, "save_model", self._save))
        self._undo.callback(wrap(trainer, "train", self._train))

    def _save(
        self, inner: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        inner(output_dir, *args, **kwargs)
        if self._hold.active and self._trainer.args.should_save:
            folder = Path(output_dir or self._trainer.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self._hold.state_dict(), folder / self._file)

    def _train(
        self, inner: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kw: Any
    ) -> Any:
        trainer, folder = self._trainer, resume_from_checkpoint
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(trainer.args.output_dir)
        if folder:
            self._load(folder)
        result = inner(resume_from_checkpoint, *args, **kw)
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
            self._load(trainer.state.best_model_checkpoint)
        return result

    def _load(self, folder: str) -> None:
        path = Path(folder) / self._file
        if not path.is_file():
            raise GradwireError(
                f"The checkpoint has no saved hold: {str(path)!r} is missing. To resume from it "
                "with the hold as it is now, leave out checkpoint_hold."
            )
        self._hold.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
