"""Outputs whose memory someone else holds too, as when a module returns its input.

Such an output is handed on as a true view of that memory, so autograd follows every in-place op
on it. But an in-place op sends its gradient straight to the view's base, past the module's edges.
A hook on the base then sends that gradient back through them, or refuses if it cannot tell the
output's share from the rest.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import apply_identity
from gradwire.core.private import aliasing
from gradwire.edges.detours import detour
from gradwire.edges.labels import Label
from gradwire.edges.nodes import nodes_since

Via = tuple[GradientEdge, Any]
"""An alias's history, and its size, stride and offset."""


def shared_memory_error(label: Label | None) -> GradwireError:
    """Explain an in-place op that cannot be followed."""
    return GradwireError(
        f"The output of {label or 'a module'} shares memory with another tensor in use, such as "
        "its input, and that memory was later changed in place. gradwire cannot tell which part "
        "of the gradient belongs to the output. Make that op out of place, or leave this module "
        "out."
    )


class _Link:
    """One output on a shared memory."""

    def __init__(self, label: Label, strict: bool, output: Tensor, base: Tensor) -> None:
        self.label, self.strict = label, strict
        self.viewable = _is_viewable(output, base)
        if self.viewable:
            self.base_offset = int(base.storage_offset())
            self.geometry = _geometry(output, self.base_offset)
        self.via: Via | None = None
        self.settled = False  # no in-place op has bypassed it, and none can
        self.ran_in = -1  # the latest backward that came through it
        self.view: Any = lambda: None
        self.tether: Any = lambda: None
        self.rescued: GradientEdge | None = None

    def path(self) -> GradientEdge | None:
        """Return the way through the edges, if an in-place op on this output still holds it."""
        if (view := self.view()) is not None:
            view.grad_fn  # noqa: B018  Reading it drops the view's own hold on its old history.
        tether = self.tether()
        return self.rescued if tether is None else tether.path


class _Tether:
    """Lives as long as an output's first history, which an in-place op on it keeps until run."""

    def __init__(self, link: _Link, memory: "_Memory", path: GradientEdge) -> None:
        # The hook on the base may not hold `path`: that cycle would run through C++ and leak.
        self.link, self.memory, self.path = link, memory, path

    def __del__(self) -> None:
        link = self.link
        if aliasing is None or aliasing.backward_id is None:  # the interpreter is closing
            return
        if not self.memory.changed():
            link.settled = True
        elif aliasing.backward_id() != -1:
            link.rescued = self.path
            aliasing.after_backward(lambda: setattr(link, "rescued", None))


class _Memory:
    """The links on one base, until its next in-place op."""

    def __init__(self, base: Tensor) -> None:
        self.links: list[_Link] = []
        self.position = base.output_nr
        witness, at_start = aliasing.version_witness(base), aliasing.version(base)
        # Once the base is gone, so are its views: later writes come through other aliases.
        self.at_death = at_death = list[int]()
        self.base = weakref.ref(base, lambda _: at_death.append(aliasing.version(witness)))
        self.witness, self.at_start = witness, at_start

    def changed(self) -> bool:
        now = self.at_death[0] if self.at_death else aliasing.version(self.witness)
        return now != self.at_start

    def __call__(self, grads: tuple[Tensor | None, ...]) -> Any:
        grad = grads[self.position]
        if grad is None or not self.changed():
            return None
        links = [link for link in self.links if not link.settled]
        routed = self._reroute(grad, links) if links else grad
        if routed is not None:
            return (*grads[: self.position], routed, *grads[self.position + 1 :])
        for link in links:
            link.rescued = None
        for link in links:
            if link.strict:
                raise shared_memory_error(link.label)
        return None

    def _reroute(self, grad: Tensor, links: list[_Link]) -> Tensor | None:
        now, last = aliasing.backward_id(), links[-1]
        path = last.path()
        if path is None or not aliasing.is_from_one_view_write(grad):
            return None
        if any(link.ran_in == now for link in links):
            return None
        end = last.via[0] if last.via else GradientEdge(aliasing.running_node(), self.position)
        (through,) = detour([path], [end], [grad.as_strided(*last.geometry)])
        if through is None or any(link.ran_in < now for link in links[:-1]):
            return None  # another output is beside this one, not behind it
        rest = grad.new_empty_strided(grad.size(), grad.stride()).copy_(grad)
        rest.as_strided(*last.geometry).zero_()
        if last.via:
            size, stride, offset = last.via[1]
            place = size, stride, offset - last.base_offset
            through = torch.as_strided_scatter(torch.zeros_like(rest), through, *place)
        return rest + through


class _View(Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, base: tuple[Tensor], tether: _Tether) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tether = tether
        view = view_like(output, base[0])
        return view if type(view) is type(output) else view.as_subclass(type(output))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        ctx.tether.link.ran_in = aliasing.backward_id()
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]


def _geometry(tensor: Tensor, origin: int) -> Any:
    return tensor.size(), tensor.stride(), tensor.storage_offset() - origin


def _behind(history: Any, base: Tensor) -> list[_Link]:
    """Return the links between a node and the present history of `base`, nearest first."""
    if _memory_of(base) is None:
        return []
    nodes = nodes_since([history], aliasing.node_number(base.grad_fn) + 1)
    return [node.tether.link for node in nodes if hasattr(node, "tether")]


def source_of(output: Tensor, own: Tensor, written_back: bool) -> Via | None:
    """Say where the history of `output`, a view of `own`, ends, if not at the caller's base.

    That is so when it was made from an alias whose in-place change was then written back.
    """
    for earlier in _behind(output.grad_fn, own):
        if earlier.via:
            return earlier.via
    return (get_gradient_edge(own), _geometry(own, 0)) if written_back else None


def _inherited(output: Tensor, base: Tensor, memory: _Memory) -> Via | None:
    """Say where the history of `output` ends, if it was made from an earlier link that has one."""
    sourced = [earlier for earlier in memory.links if earlier.via]
    behind = _behind(output.grad_fn, base) if sourced else []
    return next((earlier.via for earlier in behind if earlier in sourced), None)


def _is_viewable(tensor: Tensor, base: Tensor) -> bool:
    return (
        not aliasing.has_own_dispatch(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (tensor.dtype, tensor.is_conj(), tensor.is_neg())
        == (base.dtype, base.is_conj(), base.is_neg())
    )


def view_like(tensor: Tensor, base: Tensor) -> Tensor:
    """Return the view of `base` that covers the same memory as `tensor`."""
    return base.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())


def _memory_of(base: Tensor) -> _Memory | None:
    node: Any = base.grad_fn
    return None if node is None else node.metadata.get((_Memory, base.output_nr))


def has_link(base: Tensor) -> bool:
    """Whether some view of `base` has edges in its history."""
    return _memory_of(base) is not None


def has_strict_link(base: Tensor) -> bool:
    """Whether an output on this memory has edges that may not be bypassed."""
    memory = _memory_of(base)
    return memory is not None and any(link.strict for link in memory.links)


def link(output: Tensor, base: Tensor, label: Label, strict: bool, via: Via | None) -> Tensor:
    """Return a view of `base` with the history of `output`, an alias of that memory.

    Unless `strict`, a gradient that cannot be sent through `output` passes it by.
    """
    node: Any = base.grad_fn
    if node is None:  # autograd allows no in-place op on a leaf, and has none to follow on data
        return output

    def step(tensors: Any, whole: bool) -> Any:
        if not whole:
            return tensors
        memory = _memory_of(base)
        if memory is None or memory.changed():
            memory = node.metadata[_Memory, base.output_nr] = _Memory(base)
            node.register_prehook(memory)
        joined = _Link(label, strict, tensors[0], base)
        memory.links.append(joined)
        if not joined.viewable:
            joined.strict = True  # autograd does not follow it either
            return tensors
        joined.via = via or _inherited(tensors[0], base, memory)
        tether = _Tether(joined, memory, get_gradient_edge(tensors[0]))
        view = _View.apply(tensors[0], (base,), tether)
        aliasing.allow_in_place(view)
        joined.view, joined.tether = weakref.ref(view), weakref.ref(tether)
        return [view]

    return apply_identity([output], step)[0]


def settle(history: Any, base: Tensor) -> None:
    """Note that an in-place op on `base` has kept the links behind `history` on its path."""
    for kept in _behind(history, base):
        kept.settled = True
