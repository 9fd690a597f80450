"""Which example, or which token position, each entry of a tensor belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EXAMPLES = -1
NOBODY = -1  # an entry that is a constant, such as padding
SEVERAL = -2  # an entry with more than one owner

Shape = Sequence[int]


class Track(NamedTuple):
    """Owners along some axes of a tensor.

    With `i` an entry's row-major index over `dims`, its owner is `ids[i // inner % size]`, or
    that quotient itself without `ids`. No `dims` means one owner for the whole tensor.
    `seq` is `EXAMPLES`, or the number of the sequence whose token positions these are. Numbers
    below `EXAMPLES` stand for further inputs, which may or may not line up with the first.
    """

    seq: int
    dims: tuple[int, ...]
    inner: int
    size: int
    ids: Tensor | None

    def sole(self) -> bool:
        """Whether the batch or sequence has just this one member, so that no op can move it."""
        return not self.dims and self.ids is None

    def at(self, dims: tuple[int, ...]) -> "Track":
        """Return the same owners along other axes."""
        return Track(self.seq, dims, self.inner, self.size, self.ids)

    def same(self, other: "Track") -> bool:
        """Whether two tracks are equal without looking at any tensor's values."""
        return (
            self.dims == other.dims
            and self.ids is other.ids
            and self.inner == other.inner
            and self.size == other.size
        )


def along(seq: int, dim: int, length: int) -> Track:
    """Return the track of an axis whose entry `i` belongs to `i`."""
    if length == 0:
        return Track(seq, (), 1, 1, torch.full((1,), NOBODY, device="cpu"))
    return Track(seq, (), 1, 1, None) if length == 1 else Track(seq, (dim,), 1, length, None)


def on_host(tensor: Tensor) -> bool:
    """Whether values can be read without waiting for a device or breaking a compiled graph."""
    return not torch.compiler.is_dynamo_compiling() and tensor.is_cpu


def to_grid(track: Track, shape: Shape, full: Sequence[int] = ()) -> Tensor:
    """Return owners as integers that broadcast to `shape`, with the axes `full` at full length."""
    lengths = [shape[d] for d in track.dims]
    device = "cpu" if track.ids is None else track.ids.device
    flat = torch.arange(math.prod(lengths), device=device) // track.inner % track.size
    grid = (flat if track.ids is None else track.ids[flat]).view(lengths)
    grid = grid.permute([track.dims.index(d) for d in sorted(track.dims)])
    grid = grid.reshape([n if d in track.dims else 1 for d, n in enumerate(shape)])
    return grid.expand([n if d in full else grid.shape[d] for d, n in enumerate(shape)])


def from_grid(seq: int, grid: Tensor) -> Track | None:
    """Return the simplest track for a grid, or `None` if an entry is known to be shared."""
    if grid.numel() == 0:
        return along(seq, 0, 0)
    readable = on_host(grid)
    for d in range(grid.ndim):
        if grid.shape[d] > 1:
            first = grid.narrow(d, 0, 1)
            if grid.stride(d) == 0 or (readable and torch.equal(grid, first.expand_as(grid))):
                grid = first
    dims = tuple(d for d in range(grid.ndim) if grid.shape[d] > 1)
    ids = grid.reshape(-1)
    if readable and int(ids.min()) == SEVERAL:
        return None
    if readable and dims and int(ids[0]) == 0:
        inner, size = int((ids != 0).int().argmax()), int(ids.max()) + 1
        regular = ids.numel() % (inner * size) == 0
        if regular and torch.equal(ids, torch.arange(len(ids), device="cpu") // inner % size):
            return Track(seq, dims, inner, size, None)
    return Track(seq, dims, 1, ids.numel(), ids)


def together(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Put two tensors on one device, without ever copying to the host."""
    if first.is_cpu:
        return first.to(second.device, non_blocking=True), second
    return first, second.to(first.device, non_blocking=True)


def agree(first: Tensor, second: Tensor) -> Tensor:
    """Return the owners of entries that are computed from one entry of each grid."""
    first, second = together(first, second)
    other = torch.where((first == second) | (second == NOBODY), first, SEVERAL)
    return torch.where(first == NOBODY, second, other)


def agree_along(grid: Tensor, dims: Sequence[int]) -> Tensor:
    """Return the owners of sums over `dims`, which stay as axes of length one."""
    top = grid.amax(list(dims), keepdim=True)
    clash = ((grid != top) & (grid != NOBODY)) | (grid == SEVERAL)
    return torch.where(clash.sum(list(dims), keepdim=True) > 0, SEVERAL, top)


def merge(first: Track, second: Track, shape: Shape) -> Track | None:
    """Return the owners of an elementwise result, or `None` if they clash."""
    if first.same(second):
        return first
    if first.ids is None and second.ids is None and first.dims[1:] == second.dims[1:] == ():
        return None
    return from_grid(first.seq, agree(to_grid(first, shape), to_grid(second, shape)))


def filled(track: Track, shape: Shape) -> Track:
    """Give constant entries, such as padding, to the one example that they lie in line with."""
    if track.ids is None or not on_host(track.ids) or int(track.ids.min()) != NOBODY:
        return track
    grid = to_grid(track, shape)
    for d in track.dims:
        shared = agree_along(grid, [d])
        if int(shared.min()) != SEVERAL:
            grid = shared
    return from_grid(track.seq, grid) or track


def reshaped(track: Track, old: Shape, new: Shape) -> Track:
    """Return the track after a reshape."""
    if not track.dims:
        return track
    if 0 in tuple(old):
        return along(track.seq, 0, 0)
    first, last = min(track.dims), max(track.dims)
    if track.dims != tuple(d for d in range(first, last + 1) if old[d] != 1):
        ids = to_grid(track, old, range(first, last + 1)).reshape(-1)
        track = Track(track.seq, track.dims, 1, ids.numel(), ids)
    # Owners change every `step` entries of the flattened tensor and repeat after `period`.
    step = track.inner * math.prod(old[last + 1 :])
    period = step * track.size
    dims: list[int] = []
    stride, inner = 1, step
    for d in reversed(range(len(new))):
        span = stride * new[d]
        if not dims and step % span == 0:
            inner = step // span
        elif new[d] != 1 and stride % period != 0:
            dims.insert(0, d)
        stride = span
    return Track(track.seq, tuple(dims), inner, track.size, track.ids)
