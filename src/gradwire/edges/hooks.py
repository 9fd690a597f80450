"""PyTorch's full backward hooks, without its restrictions on in-place ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.calls import Depth, Proceed
from gradwire.core.errors import RuleError
from gradwire.core.handles import Handle
from gradwire.core.names import unwrap
from gradwire.core.private.tracing import leave_to_eager
from gradwire.edges.boundary import cross
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key
from gradwire.edges.nodes import Grads, joint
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
        return cross(_Hooked(self.label, self.module, plan), proceed, args, kwargs)

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            leave_to_eager("A full backward hook runs eagerly; gw.rewrite compiles whole.")
        return proceed(args, kwargs)


class _Hooked(Visit):
    """One call. It holds no tensor but the output's gradients, between its two nodes."""

    def __init__(self, label: Label, module: nn.Module, hooks: Any) -> None:
        self.label, self.module, self.hooks = label, module, hooks
        self.grad_output: Gradients | None = None
        self.input_slots: list[int] = []
        self.input_count = 0

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        self.input_count = len(args)
        for _, pre in self.hooks:
            if not pre:
                break
        else:
            return tensors
        places, self.input_slots = _top_level(keys, tensors)
        self.likes = [(tensors[at].shape, tensors[at].dtype, tensors[at].device) for at in places]
        return _joined(tensors, places, self.to_inputs)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(output, tuple):
            places, self.output_slots = _top_level(keys, tensors)
            self.output_count = len(output)
        else:  # one tensor, or a container that PyTorch's hooks skip: its tensors, in order
            places = [at for at, tensor in enumerate(tensors) if needs_gradient(tensor)]
            self.output_slots, self.output_count = places, len(tensors)
        return _joined(tensors, places, self.from_outputs)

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
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, self.likes, strict=True)
        ]
        given = _spread(filled, self.input_slots, self.input_count)
        current = self._post(given, grad_output)
        return filled if current is given else [current[slot] for slot in self.input_slots]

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


def _top_level(keys: list[Key], tensors: list[Tensor]) -> tuple[list[int], list[int]]:
    """Find the tuple's own tensors that need a gradient: their places, and their positions."""
    places, slots = [], []
    for at, key in enumerate(keys):
        if len(key) == 1 and isinstance(key[0], int) and needs_gradient(tensors[at]):
            places.append(at)
            slots.append(key[0])
    return places, slots


def _joined(
    tensors: list[Tensor], places: list[int], back: Callable[[Grads], Grads]
) -> Sequence[Tensor]:
    if len(places) == len(tensors):
        return joint(tensors, back) if places else tensors
    if not places:
        return tensors
    done = list(tensors)
    for at, alias in zip(places, joint([tensors[at] for at in places], back), strict=True):
        done[at] = alias
    return done


def _spread(grads: Grads, slots: list[int], count: int) -> Gradients:
    if len(slots) == count:
        return tuple(grads)
    spread: list[Tensor | None] = [None] * count
    for slot, grad in zip(slots, grads, strict=True):
        spread[slot] = grad
    return tuple(spread)
