"""Values set aside from a parameter."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Self

import torch
from torch import Tensor

from gradwire.core.entry_mask import EntryMask


def union(covers: Iterable[EntryMask | None]) -> EntryMask | None:
    """Return the entries in any of the covers. `None` stands for no entries."""
    present = [cover for cover in covers if cover is not None]
    if len(present) <= 1:
        return present[0] if present else None
    return reduce(or_, present).smallest()


def minus(cover: EntryMask | None, other: EntryMask | None) -> EntryMask | None:
    """Return the entries of `cover` that are not in `other`."""
    if cover is None or other is None:
        return cover
    return None if other.whole or other is cover else (cover & ~other).smallest()


@dataclass(frozen=True)
class Stash:
    """The values of a cover's entries and no others. They are whole, even if it is sharded."""

    cover: EntryMask
    values: Tensor

    @classmethod
    def take(cls, whole: Tensor, cover: EntryMask) -> Self:
        """Copy the cover's entries out of a plain tensor of the full shape."""
        return cls(cover, whole.clone() if cover.whole else whole[_index(cover, whole)])

    def over(self, whole: Tensor | None = None) -> Tensor:
        """Return a copy of `whole`, by default zeros, with these values in their places."""
        if whole is None:
            result = self.values.new_zeros(self.cover.shape)
        else:
            # The wider type, so that a spell in half precision does not round what was set aside.
            result = whole.to(torch.promote_types(whole.dtype, self.values.dtype), copy=True)
        result[_index(self.cover, result)] = self.values.to(result)
        return result


def shape_for(cover: EntryMask) -> tuple[int, ...]:
    """Return the shape of the values of a `Stash` of this cover."""
    if cover.flags is None:
        return cover.shape
    if cover.dim is None:
        return (cover.count(),)
    return tuple(int(cover.flags.sum()) if d == cover.dim else n for d, n in enumerate(cover.shape))


def _index(cover: EntryMask, whole: Tensor) -> tuple[slice | Tensor, ...]:
    if cover.flags is None:
        return ()
    return (*[slice(None)] * (cover.dim or 0), cover.flags.to(whole.device))
