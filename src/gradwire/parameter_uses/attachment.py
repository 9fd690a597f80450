"""What is put on a model while its parameters are tracked: gates, interceptors and hooks."""

import inspect
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from gradwire.core.calls import Depth, Proceed, intercept
from gradwire.core.checkpointing import around_reentrant_checkpoints, on_checkpoint
from gradwire.core.errors import RoutingError
from gradwire.core.names import describe, named_modules
from gradwire.core.slots import Slot, slots
from gradwire.parameter_uses.batch_mode import run_reentrant_checkpoint
from gradwire.parameter_uses.custom_ops.registry import see_custom_functions
from gradwire.parameter_uses.gates import GradientGuard, SlotGates
from gradwire.parameter_uses.partition import Partition
from gradwire.parameter_uses.silence import Pattern
from gradwire.torch_compat.autograd import in_func_transform
from gradwire.torch_compat.dynamo_modes import show_every_op
from gradwire.torch_compat.fsdp import is_fsdp_unit
from gradwire.tracking.checkpoint import save_open_modes
from gradwire.tracking.memo import OutcomeMemo
from gradwire.tracking.mode import Args, CalledModule, HandlerFactory, Kwargs, TrackingMode, mode_of
from gradwire.tracking.state import ForwardState, TrackedModel
from gradwire.tracking.tag_store import TagStore

_attached: WeakSet["ModelAttachment"] = WeakSet()


def tracked_parameters(model: nn.Module) -> set[str]:
    """Return the names of the model's parameters that any attachment tracks."""
    taken = {place for each in _attached for gates in each.gates for place in gates.slot.places}
    return {name for slot in slots(model) if taken.intersection(slot.places) for name in slot.names}


class ModelAttachment:
    """Tracks some parameters of a model, until `remove`. The model keeps it alive.

    Attributes:
        memos: The outcomes of ops, by the regions that a batch silences.
        excused: The parameters that a custom Function has read in an unrouted block, since the
            last batch began. Their gradients cannot all pass their gates.
    """

    def __init__(
        self,
        model: nn.Module,
        partitions: dict[Slot, Partition],
        batch_dim: int,
        allow_mixing: bool,
    ) -> None:
        if clash := tracked_parameters(model).intersection(slot.name for slot in partitions):
            raise RoutingError(
                f"Parameter {min(clash)!r} belongs to another router. Call remove() on that one "
                "first, or give one router all the regions."
            )
        first = next((slot.name for slot in partitions), None)
        self.model = TrackedModel(model, batch_dim, allow_mixing, first)
        self.memos: defaultdict[Pattern, OutcomeMemo] = defaultdict(OutcomeMemo)
        self.excused: set[Partition] = set()
        self.gates = [
            SlotGates(slot, GradientGuard(partition, self.excused), self._forget_outcomes)
            for slot, partition in partitions.items()
        ]
        self._not_yet_sharded = self._interceptors(model)
        with ExitStack() as stack:
            for module, interceptor in self._not_yet_sharded.items():
                stack.callback(intercept(module, interceptor.call, Depth.ROUTING))
            stack.callback(on_checkpoint(save_open_modes, self))
            stack.callback(around_reentrant_checkpoints(run_reentrant_checkpoint, self))
            stack.callback(show_every_op(TrackingMode, self))
            stack.callback(see_custom_functions(model, self))
            for gates in self.gates:
                stack.callback(gates.remove)
                gates.current()
            _attached.add(self)
            stack.callback(_attached.discard, self)
            stack.callback(self._forget_outcomes)
            self._undo = stack.pop_all()

    def _interceptors(self, model: nn.Module) -> dict[nn.Module, "_CallInterceptor"]:
        """Make one for the model, and for each module that has tracked parameters below it."""
        modules = dict(named_modules(model))
        below: dict[nn.Module, tuple[str, dict[SlotGates, None]]] = {modules[""]: ("", {})}
        for gates in self.gates:
            for name in gates.slot.names:
                while name:
                    name = name.rpartition(".")[0]
                    below.setdefault(modules[name], (name, {}))[1][gates] = None
        return {m: _CallInterceptor(self, name, m, list(own)) for m, (name, own) in below.items()}

    def _forget_outcomes(self) -> None:
        """Empty the memos, which hold parameters and their gates."""
        for memo in list(self.memos.values()):
            memo.clear()

    def open_mode(self, handlers: HandlerFactory) -> TrackingMode:
        """Open a mode in this thread, with the parameters tagged. The caller closes it."""
        if self not in _attached:
            raise RoutingError("This router was removed. Make a new one with gw.route.")
        self._hook_fsdp_units()
        mode = TrackingMode(self, handlers, TagStore(), ForwardState())
        mode.tags.open()
        try:
            _tag_all(self.gates, mode.tags)
        except BaseException:
            mode.tags.close()
            raise
        mode.open()
        return mode

    def _hook_fsdp_units(self) -> None:
        # `fully_shard` may come after this attachment. It takes a hook, not an interceptor,
        # because this must stay out of compiled graphs.
        for module in [module for module in self._not_yet_sharded if is_fsdp_unit(module)]:
            hook = torch.compiler.disable(self._not_yet_sharded.pop(module).after_unshard)
            self._undo.callback(module.register_forward_pre_hook(hook).remove)

    def remove(self) -> None:
        """Leave the model as it was."""
        self._undo.close()


def _tag_all(every: list[SlotGates], tags: TagStore) -> None:
    for gates in every:
        gates.tag(tags)


class _CallInterceptor:
    """Shows one module's calls to the attachment's open mode."""

    def __init__(
        self, attachment: ModelAttachment, name: str, module: nn.Module, gates: list[SlotGates]
    ) -> None:
        self._attachment, self._label, self._gates = attachment, describe(name, module), gates
        first = ""
        with suppress(TypeError, ValueError):  # a built-in `forward` has no signature
            first = next(iter(inspect.signature(module.forward).parameters), "")
        self._module = CalledModule(not name, first, self._before_outermost_call)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> Any:
        if (mode := mode_of(self._attachment)) is not None:
            return mode.call_module(self._module, proceed, args, kwargs)
        if torch.is_grad_enabled() and any(g.slot.get().requires_grad for g in self._gates):
            raise RoutingError(
                f"A forward of {self._label} would record gradients outside a batch, so nothing "
                "says which examples teach its routed parameters. Run it inside "
                "router.batch(...), router.unrouted() or torch.no_grad()."
            )
        return proceed(args, kwargs)

    def _before_outermost_call(self, tags: TagStore) -> None:
        if in_func_transform() and torch.is_grad_enabled():
            raise RoutingError(
                f"Routing cannot run {self._label} under a torch.func transform such as vmap or "
                "grad. Use a plain backward, or remove the router for this call."
            )
        _tag_all(self._gates, tags)

    def after_unshard(self, module: nn.Module, args: Args) -> None:
        """Tag the gathered parameters that FSDP has just put in place."""
        if (mode := mode_of(self._attachment)) is not None:
            mode.unseen(_tag_all, self._gates, mode.tags)
