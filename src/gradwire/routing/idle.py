"""Find the regions that nothing has taught, so that an optimizer step can leave them still.

A region is idle if its whole gradient is zero. So accumulation, dropped gradients and unrouted
steps need no bookkeeping, and replicas agree because their gradients do.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from gradwire.core.entry_mask import EntryMask
from gradwire.core.shards import is_sharded, local, placement, shard_like
from gradwire.parameter_uses.gates import SlotGates
from gradwire.parameter_uses.partition import NO_REGION, Partition


def _is_taught(grad: Tensor, partition: Partition, region: int) -> Tensor:
    """Whether this rank's part of the gradient has a non-zero entry in the region."""
    found = local(grad).to_dense().ne(0)
    if len(partition.regions) > 1:
        found &= shard_like(partition.mask(region, found.device), grad)
    return found.any()


def idle_entries(every: list[SlotGates], ids: set[int]) -> Iterator[tuple[Tensor, EntryMask]]:
    """Yield the entries of each region that has no gradient in the parameters with these ids."""
    stepping = [
        (t, gates.partition) for gates in every for t in gates.slot.tensors() if id(t) in ids
    ]
    stepping.sort(key=lambda pair: pair[0].numel())  # a small parameter may settle it soonest
    regions = sorted({r for _, partition in stepping for r in partition.regions} - {NO_REGION})
    if not regions:
        return
    taught = torch.zeros(len(regions), dtype=torch.int32, device=stepping[0][0].device)
    for n, region in enumerate(regions):
        for tensor, partition in stepping:
            if tensor.grad is not None and region in partition.regions:
                taught[n] |= _is_taught(tensor.grad, partition, region).to(taught.device)
                if taught.is_cpu and taught[n]:  # on a device, reading it would be a wait
                    break
    for mesh in dict.fromkeys(placement(t)[0] for t, _ in stepping if is_sharded(t)):
        for group in mesh.get_all_groups():
            distributed.all_reduce(taught, distributed.ReduceOp.MAX, group)
    for region, is_taught in zip(regions, taught.tolist(), strict=True):
        if not is_taught:
            yield from ((t, p.entries(region)) for t, p in stepping if region in p.regions)
