"""PyTorch's full backward hooks, without its restrictions on in-place ops."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.calls import Depth, Proceed
from gradwire.core.errors import RuleError
from gradwire.core.handles import Handle
from gradwire.core.names import unwrap
from gradwire.core.private.aliasing import version
from gradwire.core.private.stores import awaits_forward_hooks
from gradwire.core.private.tracing import leave_to_eager
from gradwire.edges.boundary import cross, onto
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key
from gradwire.edges.nodes import Backs, Grads, joint
from gradwire.edges.station import Run, Shared
from gradwire.edges.visit import Visit, needs_gradient

Gradients = tuple[Any, ...]


def register_full_backward_hook(
    module: nn.Module,
    hook: Callable[[Any, Gradients, Gradients], Gradients | None],
    prepend: bool = False,
) -> Handle:
    """Do `module.register_full_backward_hook`, also where the model works in place.

    Args:
        module: Any module.
        hook: `hook(module, grad_input, grad_output)`, which may return a new `grad_input`. Both
            are tuples, with one entry for each positional argument or output, and `None` for
            those that have no gradient.
        prepend: Whether to run before the hooks that this function has already put there.
    """
    return _Hook(module, hook, False, prepend)


def register_full_backward_pre_hook(
    module: nn.Module, hook: Callable[[Any, Gradients], Gradients | None], prepend: bool = False
) -> Handle:
    """Do `module.register_full_backward_pre_hook`, also where the model works in place.

    Args:
        module: Any module.
        hook: `hook(module, grad_output)`, which may return a new `grad_output`.
        prepend: Whether to run before the hooks that this function has already put there.
    """
    return _Hook(module, hook, True, prepend)


class _Hook(Handle):
    def __init__(self, module: nn.Module, hook: Any, pre: bool, prepend: bool) -> None:
        super().__init__()
        module = unwrap(module)
        if not callable(hook):
            raise RuleError(f"A backward hook must be a function, got {type(hook).__name__}.")
        self._undo.callback(_HookStation.add("", module, Depth.RULES, (hook, pre), prepend))


class _HookStation(Shared):
    def __init__(self, name: str, module: nn.Module, depth: int) -> None:
        super().__init__(name, module, depth)
        self.label = Label(name, module, f"a {type(module).__name__}")

    def plan(self) -> Any:
        return self.entries

    def perform(
        self, plan: Any, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not torch.is_grad_enabled():
            return proceed(args, kwargs)
        visit = _Hooked(self.label, self.module, plan)
        if awaits_forward_hooks(self.module):
            return cross(_BeforeForwardHooks(visit), proceed, args, kwargs)
        return cross(visit, proceed, args, kwargs)

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            leave_to_eager("A full backward hook runs eagerly; gw.rewrite compiles whole.")
        return proceed(args, kwargs)


class _Hooked(Visit):
    """One call. It holds no tensor but the output's gradients, between its two nodes."""

    grad_output: Gradients | None = None
    input_slots: Sequence[int] = ()

    def __init__(self, label: Label, module: nn.Module, hooks: Any) -> None:
        self.label, self.module, self.hooks = label, module, hooks

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        self.input_count = len(args)
        for _, pre in self.hooks:
            if not pre:
                aliases, self.input_slots = _joined(keys, tensors, self.to_inputs, zeros=True)
                return aliases
        return tensors

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(output, tuple):
            self.output_count = len(output)
        else:  # one tensor, or a container that PyTorch's hooks skip: its tensors, in order
            self.output_count, keys = len(tensors), list(zip(range(len(tensors))))
        aliases, self.output_slots = _joined(keys, tensors, self.from_outputs, zeros=False)
        return aliases

    def from_outputs(self, grads: Grads) -> Grads:
        given = current = _spread(grads, self.output_slots, self.output_count)
        for hook, pre in self.hooks:
            if pre and (result := hook(self.module, current)) is not None:
                current = self._checked(result, current, "grad_output")
        if self.input_slots:
            self.grad_output = current
        else:
            self._post((None,) * self.input_count, current)
        return grads if current is given else [current[slot] for slot in self.output_slots]

    def to_inputs(self, grads: Grads) -> Grads:
        grad_output, self.grad_output = self.grad_output, None
        if grad_output is None:  # a second derivative, which did not come through the outputs
            return grads
        given = _spread(grads, self.input_slots, self.input_count)
        current = self._post(given, grad_output)
        return grads if current is given else [current[slot] for slot in self.input_slots]

    def _post(self, grad_input: Gradients, grad_output: Gradients) -> Gradients:
        for hook, pre in self.hooks:
            if not pre and (result := hook(self.module, grad_input, grad_output)) is not None:
                grad_input = self._checked(result, grad_input, "grad_input")
        return grad_input

    def _checked(self, result: Any, given: Gradients, name: str) -> Gradients:
        problem = None
        if not isinstance(result, (tuple, list)):
            problem = f"a {type(result).__name__}"
        elif not all(new is None or isinstance(new, Tensor) for new in result):
            problem = f"({', '.join(type(new).__name__ for new in result)})"
        elif len(result) != len(given):
            problem = f"{len(result)} gradients"
        elif name == "grad_input" and not self.input_slots and any(g is not None for g in result):
            problem = "a gradient, though no input needs one"
        for at, (new, old) in enumerate(zip(result, given, strict=True) if not problem else ()):
            if new is not None and old is not None and new.shape != old.shape:
                problem = f"shape {tuple(new.shape)} for {name}[{at}], not {tuple(old.shape)}"
        if problem:
            raise RuleError(
                f"A backward hook on {self.label} returned {problem}. Return None, or a new "
                f"{name} alone: a tuple of {len(given)}, each a tensor or None, as in (grad,)."
            )
        return tuple(result)


class _BeforeForwardHooks(Visit):
    """PyTorch's `grad_output` belongs to what the module's forward hooks make of its output."""

    def __init__(self, hooked: _Hooked) -> None:
        self.label, self.hooked = hooked.label, hooked

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        self.versions = [(tensor, version(tensor)) for tensor in tensors if tensor.requires_grad]
        return self.hooked.inputs(args, kwargs, keys, tensors)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        if any(version(tensor) != before for tensor, before in self.versions):
            # PyTorch refuses an in-place module. Its caller may go on with the input.
            return self.hooked.outputs(output, keys, tensors)
        hooked, thread = self.hooked, threading.get_ident()

        def last(module: nn.Module, args: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            handle.remove()
            return onto(hooked, output)

        handle = hooked.module.register_forward_hook(last, always_call=True)
        return tensors


def _joined(
    keys: list[Key], tensors: list[Tensor], back: Backs, zeros: bool
) -> tuple[Sequence[Tensor], Sequence[int]]:
    """Join a tuple's own tensors that need a gradient. Return all tensors, and those positions."""
    if keys == [(0,)] and tensors[0].requires_grad:
        return joint(tensors, back, zeros), (0,)
    places = [
        at
        for at, key in enumerate(keys)
        if len(key) == 1 and isinstance(key[0], int) and needs_gradient(tensors[at])
    ]
    if not places:
        return tensors, ()
    aliases = dict(zip(places, joint([tensors[at] for at in places], back, zeros), strict=True))
    return [aliases.get(at, t) for at, t in enumerate(tensors)], [keys[at][0] for at in places]


def _spread(grads: Grads, slots: Sequence[int], count: int) -> Gradients:
    if len(slots) == count:
        return tuple(grads)
    spread: list[Tensor | None] = [None] * count
    for slot, grad in zip(slots, grads, strict=True):
        spread[slot] = grad
    return tuple(spread)
