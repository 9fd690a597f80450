"""Let nested backwards read what a layer saved inside a non-reentrant checkpoint.

A checkpoint recomputes its whole stretch for each backward that unpacks a tensor, nested ones too.
So each tensor is packed twice, and the outer backward unpacks the spare for the nested ones.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradwire.core.private.saved import checkpoint_hooks


@dataclass
class _Packed:
    own: Any
    spare: Any
    value: Tensor | None = None


class Saved:
    """The tensors that one call saves for backward."""

    def __init__(self) -> None:
        self.hooks: Any = checkpoint_hooks()
        self.packed: list[_Packed] = []

    def collecting(self) -> AbstractContextManager[Any]:
        """Return the context for the call."""
        if self.hooks is None:
            return nullcontext()
        (pack, unpack), collected = self.hooks, self.packed

        def pack_twice(tensor: Tensor) -> _Packed:
            collected.append(packed := _Packed(pack(tensor), pack(tensor)))
            return packed

        return saved_tensors_hooks(
            pack_twice, lambda packed: unpack(packed.own) if packed.value is None else packed.value
        )

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """In a backward, keep the tensors at hand for nested ones."""
        try:
            for packed in self.packed:
                packed.value = self.hooks[1](packed.spare)
            yield
        finally:
            for packed in self.packed:
                packed.value = None
