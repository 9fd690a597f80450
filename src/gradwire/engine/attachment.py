"""What is put on a model while its parameters are tracked: gates, interceptors and hooks."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from gradwire.core.arguments import check_flag
from gradwire.core.autograd.checkpointing import around_reentrant_checkpoints, on_checkpoint
from gradwire.core.distributed.tensor_parallel import is_distributed
from gradwire.core.errors import GradwireError, RoutingError, SelectionError
from gradwire.core.modules.calls import Depth, intercept
from gradwire.core.modules.instance_attributes import changes_training
from gradwire.core.modules.names import named_modules, unwrap
from gradwire.core.modules.slots import Slot, slots
from gradwire.core.modules.structure import ModelStructure
from gradwire.engine.backward_calls import see_backward_calls
from gradwire.engine.checkpoints import save_open_modes
from gradwire.engine.custom_ops.registry import see_custom_functions
from gradwire.engine.describe import PlanCache
from gradwire.engine.interceptor import CallInterceptor, PlainForwards, tag_all
from gradwire.engine.mode import HandlerFactory, TrackingMode
from gradwire.engine.model_changes import changed_model, check_regions_kept
from gradwire.engine.parallelism import Parallelism
from gradwire.engine.reentrant_checkpoints import run_reentrant_checkpoint
from gradwire.parameter_uses.gates import GradientGuard, SlotGates
from gradwire.parameter_uses.partition import Partition
from gradwire.parameter_uses.silence import Pattern
from gradwire.selection import select
from gradwire.torch_compat.deepspeed import is_partitioned
from gradwire.torch_compat.dynamo_modes import show_every_op
from gradwire.torch_compat.fsdp import is_fsdp_unit
from gradwire.torch_compat.modules import own_parameters
from gradwire.torch_compat.patching import patch_lock
from gradwire.tracking.state import ForwardState, TrackedModel
from gradwire.tracking.tag_store import TagStore

_MOST_CACHES = 16
_attached: WeakSet["ModelAttachment"] = WeakSet()


def routed_parameters(model: nn.Module) -> set[str]:
    """Return the names of the model's parameters that take gradients only from batches."""
    return _tracked_by([each for each in _attached if each.plain is None], model)


def _tracked_by(others: list["ModelAttachment"], model: nn.Module) -> set[str]:
    taken = {place for each in others for gates in each.gates for place in gates.slot.places}
    present = slots(model) if taken else ()
    return {name for slot in present if taken.intersection(slot.places) for name in slot.names}


def mixing_modules(model: nn.Module, allow_mixing: Any) -> dict[str, nn.Module]:
    """Return the modules that an `allow_mixing` argument names."""
    if not (isinstance(allow_mixing, (str, list, tuple, set)) or callable(allow_mixing)):
        return select(model, "") if check_flag(allow_mixing, "allow_mixing", RoutingError) else {}
    try:
        return select(model, allow_mixing)
    except SelectionError as error:
        raise RoutingError(f"allow_mixing takes True, False or modules. {error}") from error


class ModelAttachment:
    """Tracks some parameters of a model, until `remove`. The model keeps it alive.

    `partition()` says which, for the model as it is at the time of the call. Ops may mix
    examples inside the `mixing_modules`. A forward outside a batch is refused, unless `plain` is
    given.

    Attributes:
        gates: One for each tracked parameter. The list is edited when the model changes.
        excused: The parameters that a custom Function has read in an unrouted block, since the
            last batch began. Their gradients cannot all pass their gates.
        silenced: For each batch that is open in some thread, the regions that it silences.
    """

    def __init__(
        self,
        model: nn.Module,
        partition: Callable[[], dict[Slot, Partition]],
        batch_dim: int,
        mixing_modules: Mapping[str, nn.Module],
        plain: PlainForwards | None = None,
    ) -> None:
        self.plain = plain
        self._partition, self._structure = partition, ModelStructure(model)
        self.model = TrackedModel(model, batch_dim, allow_mixing="" in mixing_modules)
        self.mixing_modules = {m for name, m in mixing_modules.items() if name}
        self.gates: list[SlotGates] = []
        self._plans: dict[frozenset[int], PlanCache] = {}
        self.excused: set[Partition] = set()
        self.silenced: list[Pattern] = []
        self._on_modules = ExitStack()
        with ExitStack() as stack:
            stack.callback(self._remove_from_modules)
            self._track(partition(), self._structure)
            stack.callback(on_checkpoint(save_open_modes, self))
            stack.callback(around_reentrant_checkpoints(run_reentrant_checkpoint, self))
            stack.callback(show_every_op(TrackingMode, self))
            stack.callback(see_backward_calls(self.model, self))
            self.parallelism = Parallelism(self.model)
            stack.callback(self.parallelism.remove)
            _attached.add(self)
            stack.callback(_attached.discard, self)
            self._undo = stack.pop_all()

    def _track(self, partitions: dict[Slot, Partition], structure: ModelStructure) -> None:
        """Track these parameters in place of the present ones. After an error, those stay."""
        model = self.model.module
        others = [each for each in _attached if each is not self]
        if clash := _tracked_by(others, model).intersection(s.name for s in partitions):
            raise RoutingError(
                f"Parameter {min(clash)!r} belongs to another router or probe. Call remove() on "
                "that one first, or give one router all the regions."
            )
        at_gate = None if self.plain is None else self.plain.at_gate
        old, all_gates = {gates.slot: gates for gates in self.gates}, []
        with ExitStack() as on_error:
            for slot, partition in partitions.items():
                if slot in old and old[slot].partition.equals(partition):
                    all_gates.append(old.pop(slot))  # a pending backward may need this very gate
                    continue
                guard = GradientGuard(partition, self.excused, at_gate)
                guard.check_plain = None if self.plain is None else self.plain.check_gradient
                all_gates.append(SlotGates(slot, guard, self._forget_plans))
                on_error.callback(all_gates[-1].remove)
                all_gates[-1].current()
            on_modules = on_error.enter_context(ExitStack())
            interceptors = self._interceptors(all_gates)
            for module, interceptor in interceptors.items():
                on_modules.callback(intercept(module, interceptor.call, Depth.ROUTING))
            for gates in all_gates if self.plain is None else ():
                on_modules.callback(changes_training(gates.slot.places[0][0], "router"))
            on_modules.callback(see_custom_functions(model, self))
            on_error.pop_all()
        self._on_modules.close()
        for gates in old.values():
            gates.remove()
        self.gates[:] = all_gates
        self._on_modules, self._interceptors_by_module = on_modules, interceptors
        self._when_partitioned = structure  # the model as it was when `partitions` were made
        self.model.slots = list(partitions)
        self.model.a_parameter = next((slot.name for slot in partitions), None)
        self._forget_plans()

    def follow_model(self) -> list[str]:
        """Catch up with changes to the model, and name the trainable parameters that are new."""
        if self._structure.is_current() or self not in _attached:
            return []
        with patch_lock():
            before, after = self._when_partitioned, ModelStructure(self.model.module)
            added: list[Slot] = []
            # A router's regions stay with their modules. A probe's figures go by present names.
            is_renamed = self.plain is not None and before.slots != after.slots
            if is_renamed or not before.has_places_of(after):
                try:
                    partitions = self._partition()
                except GradwireError as error:
                    raise changed_model(f"its regions no longer fit: {error}") from error
                old = {gates.slot: gates.partition for gates in self.gates}
                if self.plain is None:
                    check_regions_kept(before, old, after, partitions)
                self._track(partitions, after)
                added = [s for s in partitions if before.slot_at.keys().isdisjoint(s.places)]
            if after.modules != self._structure.modules:
                self.model.read_modules()
            self._structure = after
        return [slot.name for slot in added if slot.get().requires_grad]

    def _remove_from_modules(self) -> None:
        self._on_modules.close()
        for gates in self.gates:
            gates.remove()
        self._forget_plans()

    def _interceptors(self, all_gates: list[SlotGates]) -> dict[nn.Module, CallInterceptor]:
        """Make one for the model, each mixing module, and each that has tracked parameters."""
        modules = dict(named_modules(self.model.module))
        below: dict[nn.Module, tuple[str, dict[SlotGates, None]]] = {
            m: (name, {}) for name, m in modules.items() if not name or m in self.mixing_modules
        }
        for gates in all_gates:
            for name in gates.slot.names:
                while name:
                    name = name.rpartition(".")[0]
                    below.setdefault(modules[name], (name, {}))[1][gates] = None
        return {m: CallInterceptor(self, name, m, list(own)) for m, (name, own) in below.items()}

    def plans(self, silenced: Iterable[int]) -> PlanCache:
        """Return the cache for a batch that has silence flags for these regions."""
        if (key := frozenset(silenced)) not in self._plans:
            if len(self._plans) == _MOST_CACHES:
                self._forget_plans()
                self._plans = {}
            self._plans[key] = PlanCache(key)
        return self._plans[key]

    def _forget_plans(self) -> None:
        """Empty the caches, which hold the parameters' gates."""
        for cache in list(self._plans.values()):
            cache.clear()

    def open_mode(self, handlers: HandlerFactory) -> TrackingMode:
        """Open a mode in this thread, with the parameters tagged. The caller closes it."""
        if self not in _attached:
            raise RoutingError("This batch's handle was removed. Attach a new one.")
        self.follow_model()
        self._hook_fsdp_units()
        mode = TrackingMode(self, handlers, TagStore(), ForwardState())
        mode.tags.open()
        try:
            tag_all(self.gates, mode.tags)
        except BaseException:
            mode.tags.close()
            raise
        mode.open()
        return mode

    def _hook_fsdp_units(self) -> None:
        # Sharding may come after this attachment. It takes a hook, not an interceptor,
        # because this must stay out of compiled graphs.
        gathers = _gathers_parameters if "deepspeed" in sys.modules else is_fsdp_unit
        # A unit may be a wrapper, such as a checkpoint's, around the module that is intercepted.
        for unit in filter(gathers, self.model.module.modules() if is_distributed() else ()):
            interceptor = self._interceptors_by_module.get(unwrap(unit))
            if interceptor is not None and unit not in interceptor.fsdp_units:
                interceptor.fsdp_units.add(unit)
                hook = torch.compiler.disable(interceptor.after_unshard)
                self._on_modules.callback(unit.register_forward_pre_hook(hook).remove)

    def remove(self) -> None:
        """Leave the model as it was."""
        self._undo.close()


def _gathers_parameters(module: nn.Module) -> bool:
    own = own_parameters(module).values()
    return is_fsdp_unit(module) or any(p is not None and is_partitioned(p) for p in own)
