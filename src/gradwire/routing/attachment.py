"""What a router puts on a model: interceptors that see outermost calls, and hooks for FSDP."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from gradwire.core.calls import Depth, Proceed, intercept
from gradwire.core.errors import RoutingError
from gradwire.core.names import describe, named_modules
from gradwire.core.open_batches import OPEN
from gradwire.core.private.dispatch import transforms_active
from gradwire.core.private.modules import is_fsdp_unit
from gradwire.core.private.reentrant import surround
from gradwire.core.replay import carry
from gradwire.core.slots import slots
from gradwire.routing.crossing import cross
from gradwire.routing.gates import Gates
from gradwire.routing.scope import Callee, Scope, begin_tracing
from gradwire.routing.segments import carrier
from gradwire.routing.setting import Setting

_attached: WeakSet[Setting] = WeakSet()


def routed(model: nn.Module) -> set[str]:
    """Return the names of the model's parameters that any router routes."""
    taken = {place for setting in _attached for gate in setting.gates for place in gate.slot.places}
    return {name for slot in slots(model) if taken.intersection(slot.places) for name in slot.names}


def _scope_of(setting: Setting) -> Scope | None:
    for scope in OPEN.batches:
        if scope.owner is setting:
            return scope  # type: ignore[no-any-return]
    return None


class _Entrance:
    """The interceptor of the model, and of each module that has routed parameters below it."""

    def __init__(self, setting: Setting, name: str, module: nn.Module, gates: list[Gates]) -> None:
        self.setting, self.label, self.gates = setting, describe(name, module), gates
        first = ""
        with suppress(TypeError, ValueError):
            first = next(iter(inspect.signature(module.forward).parameters), "")
        self.callee = Callee(not name, first)

    def call(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = _scope_of(self.setting)
        if scope is None:
            if torch.is_grad_enabled() and any(g.slot.get().requires_grad for g in self.gates):
                raise RoutingError(
                    f"A forward of {self.label} would record gradients outside a batch, so nothing "
                    "says which examples teach its routed parameters. Run it inside "
                    "router.batch(...), router.unrouted() or torch.no_grad()."
                )
            return proceed(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            begin_tracing()
        if scope.inside:
            return proceed(args, kwargs)
        if not torch.compiler.is_dynamo_compiling():
            if transforms_active() and torch.is_grad_enabled():
                raise RoutingError(
                    f"Routing cannot run {self.label} under a torch.func transform such as vmap or "
                    "grad. Use a plain backward, or remove the router for this call."
                )
            scope.bind(self.gates)
        scope.inside = True
        try:
            return scope.outermost(self.callee, proceed, args, kwargs)
        finally:
            scope.inside = False

    def unsharded(self, module: nn.Module, args: Any) -> None:
        """Tag the whole parameters that FSDP has just put in place."""
        if (scope := _scope_of(self.setting)) is not None:
            scope.bind(self.gates)


def attach(model: nn.Module, setting: Setting) -> Callable[[], None]:
    """Attach a router's setting to its model, and return what undoes that."""
    if clash := routed(model).intersection(gate.slot.name for gate in setting.gates):
        raise RoutingError(
            f"Parameter {min(clash)!r} belongs to another router. Call remove() on that one "
            "first, or give one router all the regions."
        )
    modules = dict(named_modules(model))
    below: dict[nn.Module, tuple[str, dict[Gates, None]]] = {modules[""]: ("", {})}
    for gate in setting.gates:
        for name in gate.slot.names:
            while name:
                name = name.rpartition(".")[0]
                below.setdefault(modules[name], (name, {}))[1][gate] = None
    entrances = {m: _Entrance(setting, name, m, list(gates)) for m, (name, gates) in below.items()}
    with ExitStack() as stack:
        for module, entrance in entrances.items():
            stack.callback(intercept(module, entrance.call, Depth.ROUTING))
        stack.callback(carry(carrier))
        stack.callback(surround(cross))
        for gate in setting.gates:
            stack.callback(gate.remove)
            list(gate.leaves())  # guard it from now on
        _attached.add(setting)
        stack.callback(_attached.discard, setting)
        undo = stack.pop_all()
    setting.before_block = functools.partial(_hook_fsdp_units, dict(entrances), undo)
    undo.callback(setattr, setting, "before_block", None)
    return undo.close


def _hook_fsdp_units(waiting: dict[nn.Module, _Entrance], undo: ExitStack) -> None:
    # `fully_shard` may come after `route`. A hook, because this must stay out of compiled graphs.
    for module in [module for module in waiting if is_fsdp_unit(module)]:
        hook = torch.compiler.disable(waiting.pop(module).unsharded)
        undo.callback(module.register_forward_pre_hook(hook).remove)
