"""Keep a region still in an optimizer step for which nothing taught it.

The gradient decides, so accumulation, dropped gradients and unrouted steps need no bookkeeping,
and replicas agree because their gradients do.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from gradwire.core.cover import Cover
from gradwire.core.shards import is_sharded, local, placement, shard_like
from gradwire.routing.gates import Gates
from gradwire.routing.shares import FREE, Shares


def _any(grad: Tensor, shares: Shares, region: int) -> Tensor:
    """Whether this rank's part of the gradient has a non-zero entry in the region."""
    found = local(grad).to_dense().ne(0)
    if len(shares.regions) > 1:
        found &= shard_like(shares.mask(region, found.device), grad)
    return found.any()


def idle_entries(gates: list[Gates], ids: set[int]) -> Iterator[tuple[Tensor, Cover]]:
    """Yield the regions' entries in these parameters, for each region with no gradient there."""
    stepping = [(t, gate.shares) for gate in gates for t in gate.slot.tensors() if id(t) in ids]
    stepping.sort(key=lambda pair: pair[0].numel())
    regions = sorted({region for _, shares in stepping for region in shares.regions} - {FREE})
    if not regions:
        return
    taught = torch.zeros(len(regions), dtype=torch.int32, device=stepping[0][0].device)
    for n, region in enumerate(regions):
        for tensor, shares in stepping:
            if tensor.grad is not None and region in shares.regions:
                taught[n] |= _any(tensor.grad, shares, region).to(taught.device)
                if taught.is_cpu and taught[n]:  # elsewhere, looking would be a wait
                    break
    for mesh in dict.fromkeys(placement(t)[0] for t, _ in stepping if is_sharded(t)):
        for group in mesh.get_all_groups():
            distributed.all_reduce(taught, distributed.ReduceOp.MAX, group)
    for region, moves in zip(regions, taught.tolist(), strict=True):
        if not moves:
            yield from ((t, s.covers[region]) for t, s in stepping if region in s.regions)
