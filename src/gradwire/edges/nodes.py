"""The autograd nodes that stand on an edge. Each returns a new tensor on the same memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradwire.core.errors import GradwireError
from gradwire.core.local import LOCAL
from gradwire.core.passage import across
from gradwire.core.private.aliasing import direct_apply, node_number, transforming, version

Back = Callable[[Tensor], Tensor]
Grads = Sequence[Tensor | None]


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
        ctx.set_materialize_grads(False)
        ctx.back, ctx.kept = back, ()
        return tensor.detach()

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
    def forward(ctx: Any, back: Callable[[Grads], Grads], *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.back, ctx.kept = back, ()
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _check_kept(ctx)
        return None, *ctx.back(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[1:]


class _Transformed(Function):
    """`_Joint` under `torch.func`, whose calling convention is several times slower."""

    generate_vmap_rule = True

    @staticmethod
    def forward(back: Callable[[Grads], Grads], *tensors: Tensor) -> Any:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.back = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *ctx.back(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(None if t is None else t.clone() for t in tangents[1:])


class _Traced(Function):
    """`_Joint` for Dynamo. It copies: a compiled graph cannot hand an alias over a graph break."""

    @staticmethod
    def forward(ctx: Any, back: Callable[[Grads], Grads], *tensors: Tensor) -> Any:
        ctx.back = back
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *ctx.back(grads)


class _Graft(Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, memory: tuple[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return memory[0].detach()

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
    alias: Tensor
    if is_copying():
        alias = joint([tensor], lambda grads: [None if g is None else back(g) for g in grads])[0]
    elif LOCAL.followers:
        alias = across(
            [tensor], lambda ts, whole: [_edge(ts[0], back)] if whole or not observes else ts
        )[0]
    else:
        alias = _edge(tensor, back)
    return alias


def joint(tensors: Sequence[Tensor], back: Callable[[Grads], Grads]) -> Sequence[Tensor]:
    """Return aliases whose gradients `back` gets in one call."""
    apply: Any
    if torch.compiler.is_dynamo_compiling():
        apply = _Traced.apply
    else:
        apply = _Transformed.apply if transforming() else _joint
    if not LOCAL.followers:
        aliases: Sequence[Tensor] = apply(back, *tensors)
        return aliases
    return across(tensors, lambda ts, whole: apply(back, *ts))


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
