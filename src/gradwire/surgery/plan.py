"""All the edits that some blocks' changes need, and the checks on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradwire.surgery import hf_config
from gradwire.surgery.edits import Edit, apply_edits
from gradwire.surgery.resizing import Resize, tensor_edits
from gradwire.surgery.trial import Trial


class SurgeryPlan:
    """Making a plan changes nothing. It raises if the blocks cannot change as asked."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, resizes: list[Resize]) -> None:
        self._trials = {resize: Trial(resize) for resize in resizes}
        self.edits = tensor_edits(resizes)
        by_owner: dict[str | None, list[Resize]] = {}
        for resize in resizes:
            by_owner.setdefault(hf_config.owner_of(resize), []).append(resize)
        for resize in by_owner.pop(None, ()):
            self._check_without_config(resize)
        self.edits += [edit for resize in resizes for edit in resize.size_edits()]
        for owner, own in by_owner.items():
            assert owner is not None
            self.edits += hf_config.config_edits(owner, own, self.edits)

    def _check_without_config(self, resize: Resize) -> None:
        """Heads often share out the block's width, which only a trial or a config can rule out."""
        if resize.is_attention and not self._trials[resize].ran:
            is_tied = isinstance(resize.block.module, nn.MultiheadAttention)
            cause = "they share out its width" if is_tied else "it cannot be tried on one tensor"
            raise resize.refusal(
                f"{cause}, and heads need a head_dim of their own. Use gw.ablate, which keeps the "
                "size."
            )

    def apply(self, place_of: Callable[[Any], Any] = lambda target: target) -> None:
        """Make the edits, each on `place_of(target)`. If that fails, undo them all."""

        def check() -> None:
            for resize, trial in self._trials.items():
                trial.check(place_of(resize.block.module))

        apply_edits([Edit(place_of(e.target), e.attribute, e.value) for e in self.edits], check)
