"""Check that the ranks which share an example route it alike."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradwire.core.distributed.pipelines import Stage
from gradwire.core.distributed.tensor_parallel import parallel_meshes
from gradwire.core.errors import RoutingError
from gradwire.routing.batch_weights import BatchWeights
from gradwire.tracking.state import TrackedModel

_ROUNDING = 1e-2  # each rank may have computed its weights from outputs in bfloat16
_batches: WeakKeyDictionary[TrackedModel, int] = WeakKeyDictionary()


def check_same_weights(model: TrackedModel, given: BatchWeights) -> None:
    """Raise on all ranks of a tensor-parallel group if their weights or silence flags differ.

    Only the 1st, 2nd, 4th, 8th, ... batch is compared, so that a usual step sends nothing. A loop
    that gives the ranks different labels usually does so from its first batch.
    """
    number = _batches[model] = _batches.get(model, 0) + 1
    if number.bit_count() > 1:
        return
    own = {
        # A copy, since the tensor's own copies on a device would be pickled with it.
        (given.names[region], kind): each.values.to(torch.float64, copy=True)
        for kind, by_region in (("weights", given.weights), ("silence flags", given.silence))
        for region, each in by_region.items()
    }
    first, *others = _from_each_rank(own, _groups(model.meshes))
    for key in sorted(set(first).union(*others)):
        if not all(_are_close(first.get(key), other.get(key)) for other in others):
            raise RoutingError(
                f"The ranks of a tensor-parallel group gave region {key[0]!r} different {key[1]}. "
                "They share their examples, so give them all the same weights and labels."
            )


def check_same_draws(
    model: nn.Module, stages: Sequence[Stage], generator: torch.Generator | None
) -> None:
    """Raise unless the ranks that share an example have generators in one state."""
    own = None if generator is None else generator.get_state().tolist()
    groups = [stage.group for stage in stages[:1]] + _groups(parallel_meshes(model))
    states = _from_each_rank(own, groups)
    if groups and any(state is None or state != own for state in states):
        raise RoutingError(
            "In a pipeline or under tensor parallelism, the ranks that share an example must draw "
            "alike. Pass isolate_each a generator= with one seed on all."
        )


def _groups(meshes: Sequence[Any]) -> list[Any]:
    return [mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim)]


def _from_each_rank(value: Any, groups: Sequence[Any]) -> list[Any]:
    """Gather through all groups, so that every rank gets the same list and none raises alone."""
    found = [value]
    for group in groups:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, found, group)
        found = [each for part in parts for each in part]
    return found


def _are_close(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return not first.numel() or bool((first - second).abs().max() <= _ROUNDING * first.abs().max())
