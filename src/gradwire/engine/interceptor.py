"""What happens when a module with tracked parameters is called, inside a batch or outside one."""

import inspect
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradwire.core.errors import RoutingError
from gradwire.core.modules.calls import Proceed
from gradwire.core.modules.names import describe
from gradwire.engine.mode import Args, CalledModule, Kwargs, mode_of
from gradwire.parameter_uses.gates import SlotGates
from gradwire.parameter_uses.silence import Pattern
from gradwire.torch_compat.autograd import in_func_transform
from gradwire.tracking.state import TrackedModel
from gradwire.tracking.tag_store import TagStore


class PlainForwards(Protocol):
    """What a handle must provide if it allows forwards outside its batches, as a probe does."""

    def check_call(self, model: TrackedModel, label: str, args: Args, kwargs: Kwargs) -> None:
        """Called before a module with trainable, tracked parameters runs outside a batch."""

    def check_gradient(self, name: str) -> None:
        """Called when a parameter gets a gradient that has not passed its gate."""

    def at_gate(self, gate: Any, grad: Tensor | None) -> Tensor | None:
        """See `gates.AtGate`."""


class _Owner(Protocol):
    """What an interceptor reads of its `ModelAttachment`."""

    model: TrackedModel
    plain: PlainForwards | None
    mixing_modules: set[nn.Module]
    silenced: list[Pattern]


def tag_all(all_gates: list[SlotGates], tags: TagStore) -> None:
    """Tag the tensor that each parameter's slot now holds."""
    for gates in all_gates:
        gates.tag(tags)


class CallInterceptor:
    """Shows one module's calls to the attachment's open mode."""

    def __init__(
        self, attachment: _Owner, name: str, module: nn.Module, gates: list[SlotGates]
    ) -> None:
        self._attachment, self._label, self._gates = attachment, describe(name, module), gates
        self.fsdp_units: set[nn.Module] = set()  # those that have `after_unshard` as a hook
        first = ""
        with suppress(TypeError, ValueError):  # a built-in `forward` has no signature
            first = next(iter(inspect.signature(module.forward).parameters), "")
        allows_mixing = module in attachment.mixing_modules
        self._module = CalledModule(not name, first, self._before_outermost_call, allows_mixing)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> Any:
        """Run the module in the open mode. Without one, refuse a call that needs a batch."""
        if (mode := mode_of(self._attachment)) is not None:
            return mode.call_module(self._module, proceed, args, kwargs)
        teaches = torch.is_grad_enabled() and any(g.slot.get().requires_grad for g in self._gates)
        if teaches and (plain := self._attachment.plain) is not None:
            plain.check_call(self._attachment.model, self._label, args, kwargs)
        elif teaches:
            raise RoutingError(
                f"A forward of {self._label} would record gradients outside a batch, so nothing "
                "says which examples teach its routed parameters. Run it inside "
                "router.batch(...), router.unrouted() or torch.no_grad()."
            )
        if self._attachment.silenced:
            self._refuse_if_silenced()
        return proceed(args, kwargs)

    def _refuse_if_silenced(self) -> None:
        silenced = {region for pattern in self._attachment.silenced for region in pattern}
        if any(silenced.intersection(gates.partition.regions) for gates in self._gates):
            raise RoutingError(
                f"A forward of {self._label} runs in another thread than the batch that silences "
                "it, and a batch reaches only its own. Open the batch in this thread; or, to run "
                "without silence, open router.unrouted() here."
            )

    def _before_outermost_call(self, tags: TagStore) -> None:
        if in_func_transform() and torch.is_grad_enabled():
            raise RoutingError(
                f"A batch cannot run {self._label} under a torch.func transform such as vmap or "
                "grad. Use a plain backward, or remove the handle for this call."
            )
        tag_all(self._gates, tags)

    def after_unshard(self, module: nn.Module, args: Args) -> None:
        """Tag the gathered parameters that FSDP or DeepSpeed has just put in place."""
        if (mode := mode_of(self._attachment)) is not None:
            mode.unseen(tag_all, self._gates, mode.tags)
