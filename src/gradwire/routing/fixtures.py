"""Tensors that hold no examples, wherever they are passed: buffers, ranges, and what they make.

Code that calls a model's parts one by one may pass these first, as in `self.pos(arange(T))`.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.routing.follow.pointwise import RANDOM

_FACTORIES = ("arange", "linspace", "eye")


class Fixtures:
    """Knows them for one batch, from the ops that run between outermost calls."""

    def __init__(self, model: nn.Module, buffers: list[dict[str, Tensor | None]]) -> None:
        self._model, self._buffers = model, buffers

    @functools.cached_property
    def mingled(self) -> Any:
        """Tensors made from routed parameters and unknown data, as `one_hot(ids) @ table`."""
        return WeakIdKeyDictionary()

    @functools.cached_property
    def _known(self) -> Any:
        found = [b for own in self._buffers for b in own.values() if b is not None]
        return WeakIdKeyDictionary(dict.fromkeys(found))

    def __contains__(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return any(tensor is own for own in self._model.parameters())
        return tensor in self._known

    def note(self, name: str, operands: list[Tensor], out: Any) -> None:
        """Take in the result of an op on untagged operands."""
        out = operands[0] if name == "setitem_" else out
        if isinstance(out, Tensor) and (operands or name in _FACTORIES):
            if all(t in self for t in operands) and name.removesuffix("_") not in RANDOM:
                self._known[out] = None
            else:  # as when examples are copied into a buffer
                self._known.pop(out, None)

    def note_weight(self, operands: list[tuple[Tensor, bool]], out: Any) -> None:
        """Take in the result of an op on operands of which those marked true are weights."""
        unknown = (t in self.mingled if weight else t not in self for t, weight in operands)
        if isinstance(out, Tensor) and any(unknown):
            self.mingled[out] = None
