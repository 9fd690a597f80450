"""Probes inside a compiled graph.

The backward graph calls an opaque operator with each gradient. Its result is the "gradient" of
the probe's key, a tensor that requires one, so no compiler can drop the call.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradwire.core.calls import Proceed
from gradwire.core.open_batches import apply_identity
from gradwire.core.private.compiler import constant
from gradwire.edges import copies
from gradwire.edges.nests import Key
from gradwire.edges.visit import Visit, each_once
from gradwire.watching.sightings import Side

_probes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_positions = itertools.count()
_OUTPUT, _INPUT = int(Side.GRAD_OUTPUT), int(Side.GRAD_INPUT)


def key_for(probe: Any) -> Tensor:
    """Name a probe by a tensor, so that equal blocks can share one compilation."""
    _library()
    number = next(_numbers)
    _probes[number] = probe
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.float64, device="cpu", requires_grad=True)


def cross(key: Tensor, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `proceed` between the edges of the probe that `key` names."""
    return copies.cross(_Look(key), proceed, args, kwargs)


@functools.cache
def _library() -> Any:
    library = torch.library.Library("gradwire_watch", "DEF")
    library.define("look(Tensor grad, Tensor total, Tensor key, int side, int position) -> Tensor")
    library.impl("look", _look, "CompositeExplicitAutograd")
    library.impl("look", lambda grad, total, key, *_: torch.zeros_like(key), "Meta")
    return library


def _look(grad: Tensor, total: Tensor, key: Tensor, side: int, position: int) -> Tensor:
    if (probe := _probes.get(int(key))) is not None:
        probe.recorder.compiled(probe.member, Side(side), grad, total, position)
    return torch.zeros_like(key)


@constant
def _position() -> int:
    return next(_positions)


class _Edge(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, key: Tensor, side: int, position: int) -> Tensor:
        ctx.save_for_backward(tensor.sum(dtype=torch.float32), key)
        ctx.side, ctx.position = side, position
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        total, key = ctx.saved_tensors
        token = torch.ops.gradwire_watch.look(grad, total, key, ctx.side, ctx.position)
        return grad, token, None, None


class _Look(Visit):
    strict = False

    def __init__(self, key: Tensor) -> None:
        self.key = key

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        return each_once(keys, tensors, lambda _, tensor: self._edge(tensor, _INPUT))

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        return each_once(keys, tensors, lambda _, tensor: self._edge(tensor, _OUTPUT))

    def _edge(self, tensor: Tensor, side: int) -> Tensor:
        if not tensor.requires_grad or not tensor.is_floating_point():
            return tensor

        def step(tensors: Sequence[Tensor], whole: bool) -> Sequence[Tensor]:
            return [_Edge.apply(tensors[0], self.key, side, _position())] if whole else tensors

        return apply_identity([tensor], step)[0]
