"""Group what the probes and the parameter hooks see into steps: one for each backward."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.core.open_batches import OPEN
from gradwire.torch_compat.amp import scale_of
from gradwire.torch_compat.autograd import (
    OutermostBackwardEnd,
    next_node_number,
    node_number,
    running_node,
)
from gradwire.torch_compat.function_modes import no_torch_dispatch, no_torch_function
from gradwire.torch_compat.tensors import is_func_wrapped, version
from gradwire.watching import measure
from gradwire.watching.backward_observations import BackwardObservations
from gradwire.watching.expected_changes import ChangeCollector
from gradwire.watching.graph_walk import GraphWalk
from gradwire.watching.history import RECENT, History
from gradwire.watching.layers import WatchedModule
from gradwire.watching.observations import ForwardObservations, LayerSide, Observation, Time
from gradwire.watching.parameter_hooks import GradientListener, GradientListeners
from gradwire.watching.updates import UpdateMeter

_FORWARD_SIDE = {LayerSide.GRAD_OUTPUT: LayerSide.OUTPUT, LayerSide.GRAD_INPUT: LayerSide.INPUT}

WeakRef = Callable[[], object]


def _dead_ref() -> None:
    """Stands for a weak reference to nothing."""


class StepRecorder:
    """Decides which steps are watched, and writes those into the history."""

    def __init__(self, model: nn.Module, members: list[WatchedModule], history: History) -> None:
        self.model, self.members, self.history = model, members, history
        self.scaler: torch.amp.GradScaler | None = None
        self.updates: UpdateMeter | None = None  # kept alive here while the model is watched
        self.listeners = GradientListeners(members, self._on_parameter_gradient)
        self.active = True
        self._changes = ChangeCollector(model, members, history.expected)
        self._due = True  # whether the next backward is to be watched
        self._skipped_a_forward = self._watching_one_more = False

        self._tiebreak = itertools.count()
        self._last_batch: WeakRef = _dead_ref
        self._last_summed: tuple[WeakRef, tuple[int, ...]] = (_dead_ref, ())

        self._backward: WeakRef = _dead_ref  # alive while the backward runs
        self._step: BackwardObservations | None = None  # None unless that backward is watched
        self._walk = GraphWalk(history)
        self._held: dict[str, EntryMask] = {}
        self._thread: int | None = None  # of that backward, if it began on the CPU
        self._this_thread = threading.local()

    def wants_forward(self) -> bool:
        """Whether a call that starts now should get hooks on its inputs and outputs."""
        # With no parameter hooks, only those hooks can count the steps that are not watched.
        if self._due or not self.listeners.by_id:
            return True
        self._skipped_a_forward = True
        return False

    def on_call(self, member: WatchedModule, recomputed: bool) -> None:
        """Note that a layer is about to run."""
        history = self.history
        if recomputed:
            history.recomputed.add(member.layer.index)
        elif self._due:
            if history.forwards.had_backward or not history.forwards.starts:
                history.forwards = ForwardObservations()
                self._changes.note_rules_and_holds()
            history.forwards.starts.setdefault(member.layer.index, self._now())
            if OPEN.batches and OPEN.batches[-1] is not self._last_batch():
                self._last_batch = weakref.ref(OPEN.batches[-1])
                self._changes.note_batches()
        self.listeners.check(member)

    def on_values(self, member: WatchedModule, side: LayerSide, tensors: Sequence[Tensor]) -> None:
        """Sum a layer's inputs or outputs, to trace a non-finite gradient back to the forward."""
        with no_torch_function():
            for tensor in tensors if self._due else ():
                if type(tensor) is Tensor and tensor.is_floating_point() and self._is_new(tensor):
                    with no_torch_dispatch():
                        total = measure.total(tensor)
                    observation = Observation(self._now(), (member.layer.index,), side, total)
                    self.history.forwards.sums.append(observation)

    def on_gradient(self, member: WatchedModule, side: LayerSide, grad: Tensor) -> None:
        """Measure the gradient of a layer's input or output."""
        with self.history.lock, no_torch_function():
            if (step := self._watched_step(grad)) is not None:
                node = running_node()
                step.add_edge(member.layer, side, grad, node)
                # The walk is slow, and findings need only one among the recent steps.
                if self.history.watched_steps % RECENT == 0:
                    self._walk.start_at(node)

    def on_compiled_gradient(
        self, member: WatchedModule, side: LayerSide, grad: Tensor, total: Tensor, position: int
    ) -> None:
        """Measure a gradient from a compiled graph, whose forward was not seen.

        `total` is the sum of the forward tensor, and `position` its place in the traced code.
        """
        with self.history.lock, no_torch_function():
            if (step := self._watched_step(grad)) is None:
                return
            self.listeners.check(member)
            if self.history.forwards.had_backward:
                self.history.forwards = ForwardObservations()
            node, index = running_node(), member.layer.index
            step.add_compiled_edge(member.layer, side, grad, node, position)
            time = (2 * node_number(node) + 1, position)
            forwards = self.history.forwards
            forwards.starts[index] = min(time, forwards.starts.get(index, time))
            forwards.sums.append(Observation(time, (index,), _FORWARD_SIDE[side], total.clone()))

    def _on_parameter_gradient(self, listener: GradientListener, piece: Tensor) -> None:
        with self.history.lock:
            if (step := self._watched_step(piece, in_tensor_hook=True)) is not None:
                with no_torch_function(), torch.no_grad():
                    self._add_parameter(step, listener, piece)

    def _add_parameter(
        self, step: BackwardObservations, listener: GradientListener, piece: Tensor
    ) -> None:
        step.reached_parameters = True
        first, names = not self.history.parameter_steps, listener.names
        if (grad := listener.add_piece(piece, first)) is None:
            step.parameters.pop(listener, None)
            return
        if held := [self._held[name] for name in names if name in self._held]:
            grad = entries.zeroed(grad, held[0])
        step.add_parameter(listener, listener.layers, grad)
        weight = listener.tensor() if first else None
        if weight is not None and not any("bias" in name.rpartition(".")[2] for name in names):
            step.check_zero_weight(listener, weight, bool(names & self.history.expected.routed))

    def _now(self) -> Time:
        # Autograd numbers its nodes in order. Eager times are even, so that they sort just before
        # the odd time of a compiled graph whose node is made next.
        return 2 * next_node_number(), next(self._tiebreak)

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether this is not the tensor that was summed last, as the previous layer's output."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_inference():
            return False
        storage = tensor.untyped_storage()
        key = (int(tensor.storage_offset()), tensor.numel(), version(tensor))
        if self._last_summed[0]() is storage and self._last_summed[1] == key:
            return False
        self._last_summed = weakref.ref(storage), key
        return True

    def _watched_step(
        self, grad: Tensor, in_tensor_hook: bool = False
    ) -> BackwardObservations | None:
        """Return the running backward's step, if it is watched. Its first gradient starts it."""
        if not self.active or is_func_wrapped(grad) or self._is_concurrent(grad):
            return None
        if self._backward() is None:  # the last backward is over, or has raised
            self._backward = OutermostBackwardEnd.schedule(self._finish_step)
            self._thread = threading.get_ident() if grad.is_cpu else None
            self._step = BackwardObservations(scale_of(self.scaler)) if self._due else None
            if self._due:
                self._walk = GraphWalk(self.history)
                self.listeners.refresh(reorder=not in_tensor_hook)
                self.listeners.start_step()
                # Under FSDP, a hold masks the gradient only after our hook has seen it.
                self._held = self._changes.held_entries() if self.listeners.sharded() else {}
                if not self.history.parameter_steps:
                    self._changes.note_routes(compiled=False)
        return self._step

    def _is_concurrent(self, grad: Tensor) -> bool:
        """Whether another thread's backward was already running. This one is then only counted."""
        if getattr(self._this_thread, "backward", _dead_ref)() is not None:
            return True
        # An accelerator's gradients come on autograd's own threads, which tell no passes apart.
        own = not grad.is_cpu or self._thread in (None, threading.get_ident())
        if own or self._backward() is None:
            return False
        self._this_thread.backward = OutermostBackwardEnd.schedule(
            lambda: self._count_step(self._due)
        )
        return True

    def _finish_step(self) -> None:
        with self.history.lock, no_torch_function(), torch.no_grad():
            step, self._step, self._backward = self._step, None, _dead_ref
            self._walk = GraphWalk(self.history)  # the old one keeps the graph alive
            still_due = self._due
            # If the forward ran before this step was due, it has no hooks. Watch the next instead.
            if step and (step.edges or (step.parameters and not self._skipped_a_forward)):
                self._record(step)
                # A backward for the inputs alone, as in a gradient penalty, is usually followed
                # by the real one. Watch that too, but only one.
                inputs_only = bool(self.listeners.by_id) and not step.reached_parameters
                still_due = self._watching_one_more = inputs_only and not self._watching_one_more
            self._count_step(still_due)
            if self._due:
                self.listeners.refresh()

    def _count_step(self, still_due: bool) -> None:
        with self.history.lock:
            self.history.steps += 1
            self._due = still_due or self.history.steps % self.history.every == 0

    def _record(self, step: BackwardObservations) -> None:
        history = self.history
        history.record(step)
        self._changes.note_rules_and_holds()
        if step.compiled and (history.watched_steps - 1) % RECENT == 0:
            self._changes.note_routes(compiled=True)
        arrived = self.listeners.take_arrivals() if step.reached_parameters else None
        history.note_parameters(self.model, self.members, arrived)
        self.listeners.start_step()
