"""The autograd nodes that stand on an edge. Each returns a new tensor on the same memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import OPEN, apply_identity
from gradwire.core.private.aliasing import (
    alias_of,
    direct_apply,
    node_number,
    transforming,
    version,
)

Back = Callable[[Tensor], Tensor]
Grads = Sequence[Tensor | None]
Backs = Callable[[Grads], Grads]


def _check_kept(ctx: Any) -> None:
    """Refuse if the module kept an input's alias, which a later in-place op left behind."""
    for reference, at_exit, label in ctx.kept:
        alias = reference()
        if alias is not None and version(alias) != at_exit:
            raise GradwireError(
                f"{label} kept one of its inputs, and that tensor was later changed in place. "
                "gradwire cannot follow the change to the kept tensor. Make that op out of place, "
                "or keep a clone."
            )


class _Edge(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, back: Back) -> Tensor:
        ctx.materialize_grads, ctx.back, ctx.kept = False, back, ()
        return alias_of(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.kept:
            _check_kept(ctx)
        return None if grad is None else ctx.back(grad), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]


class _Joint(Function):
    @staticmethod
    def forward(ctx: Any, back: Backs, zeros: bool, *tensors: Tensor) -> Any:
        ctx.materialize_grads, ctx.back, ctx.kept = zeros, back, ()
        return tuple(map(alias_of, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if ctx.kept:
            _check_kept(ctx)
        return None, None, *ctx.back(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[2:]


class _Transformed(Function):
    """`_Joint` under `torch.func`, whose calling convention is several times slower."""

    generate_vmap_rule = True

    @staticmethod
    def forward(back: Backs, zeros: bool, *tensors: Tensor) -> Any:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(inputs[1])
        ctx.back = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.back(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(None if t is None else t.clone() for t in tangents[2:])


class _Traced(Function):
    """`_Edge` for Dynamo. It copies: a compiled graph cannot hand an alias over a graph break."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, back: Back) -> Tensor:
        ctx.back = back
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None


class _Graft(Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, memory: tuple[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return alias_of(memory[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0].clone()


_edge, _joint = direct_apply(_Edge), direct_apply(_Joint)


def is_copying() -> bool:
    """Whether an edge has to copy its tensor: under `torch.compile` and `torch.func`."""
    return torch.compiler.is_dynamo_compiling() or transforming()


def edge(tensor: Tensor, back: Back, observes: bool = False) -> Tensor:
    """Return an alias whose gradient `back` maps to the tensor's. `observes`: it changes none."""
    apply: Callable[[Tensor, Back], Tensor]
    if torch.compiler.is_dynamo_compiling():
        apply = _Traced.apply
    else:
        apply = _transformed_edge if transforming() else _edge
    if not OPEN.batches:
        return apply(tensor, back)

    def step(given: Sequence[Tensor], whole: bool) -> Sequence[Tensor]:
        return given if observes and not whole else [apply(given[0], back)]

    return apply_identity([tensor], step)[0]


def _transformed_edge(tensor: Tensor, back: Back) -> Tensor:
    return joint([tensor], lambda grads: [None if g is None else back(g) for g in grads])[0]


def joint(tensors: Sequence[Tensor], back: Backs, zeros: bool = False) -> Sequence[Tensor]:
    """Return aliases whose gradients `back` gets in one call, with `None` or `zeros` for none."""
    apply: Callable[..., Sequence[Tensor]] = _Transformed.apply if transforming() else _joint
    if not OPEN.batches:
        return apply(back, zeros, *tensors)
    return apply_identity(tensors, lambda ts, whole: apply(back, zeros, *ts))


def graft(history: Tensor, memory: Tensor) -> Tensor:
    """Return an alias of `memory` whose gradient goes to `history`, which has equal values."""
    alias: Tensor = history.clone() if transforming() else _Graft.apply(history, (memory,))
    return alias


def nodes_since(roots: Sequence[Any], first: int) -> Iterator[Any]:
    """Yield the nodes behind `roots` that are numbered `first` or later. Leaves are left out."""
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or not node.next_functions or node_number(node) < first:
            continue
        seen.add(node)
        yield node
        pending.extend(behind for behind, _ in node.next_functions)
