"""Turn what the probes and parameter hooks see into steps: one for each backward."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core import entries
from gradwire.core.cover import Cover
from gradwire.core.open_batches import OPEN
from gradwire.core.private import aliasing
from gradwire.core.private.scaling import scale_of
from gradwire.core.private.tensors import is_transformed
from gradwire.core.private.watching import BackwardEnd, undispatched
from gradwire.watching import graph, measure
from gradwire.watching.intent import Intentions
from gradwire.watching.layers import Member
from gradwire.watching.ledger import RECENT, Ledger
from gradwire.watching.parameters import Tap, Taps
from gradwire.watching.sightings import Forwards, Side, Sighting
from gradwire.watching.step import Step

_VALUES = {Side.GRAD_OUTPUT: Side.OUTPUT, Side.GRAD_INPUT: Side.INPUT}


class Recorder:
    """Decides which steps are watched, and writes those into the ledger."""

    def __init__(self, model: nn.Module, members: list[Member], ledger: Ledger) -> None:
        self.model, self.members, self.ledger = model, members, ledger
        self.scaler: Any = None
        self.updates: Any = None  # kept here, so that it lives as long as the model is watched
        self.active = self.due = True
        self.taps = Taps(members, self._parameter)
        self._intentions = Intentions(model, members, ledger.intent)
        self._declined = self._lingering = False
        self._batch: Callable[[], object] = lambda: None
        self._step = Step(watched=False)
        self._end: Callable[[], object] = lambda: None
        self._thread: int | None = None  # of the running backward, if it began on the CPU
        self._beside = threading.local()
        self._order = itertools.count()
        self._summed: tuple[Callable[[], object], tuple[Any, ...]] = (lambda: None, ())
        self._masks: dict[str, Cover] = {}

    def wants_forward(self) -> bool:
        """Whether a call that starts now should get edges."""
        # Without parameter hooks, only edges can count the steps in between.
        if self.due or not self.taps.taps:
            return True
        self._declined = True
        return False

    def call(self, member: Member, first_run: bool) -> None:
        """Note that a layer is about to run."""
        ledger = self.ledger
        if not first_run:
            ledger.recomputed.add(member.layer.index)
        elif self.due:
            if ledger.forwards.spent or not ledger.forwards.starts:
                ledger.forwards = Forwards()
                self._intentions.note()
            ledger.forwards.starts.setdefault(member.layer.index, self._now())
            if OPEN.batches and OPEN.batches[-1] is not self._batch():
                self._batch = weakref.ref(OPEN.batches[-1])
                self._intentions.note_batches()
        self.taps.check(member)

    def values(self, member: Member, side: Side, tensors: Sequence[Tensor]) -> None:
        """Take a layer's input or output, in case the gradient turns out non-finite."""
        with aliasing.unobserved():
            for tensor in tensors if self.due else ():
                if type(tensor) is Tensor and tensor.is_floating_point() and self._is_new(tensor):
                    with undispatched():
                        total = measure.total(tensor)
                    self.ledger.forwards.sums.append(
                        Sighting(self._now(), (member.layer.index,), side, total)
                    )

    def gradient(self, member: Member, side: Side, grad: Tensor) -> Tensor:
        """Take the gradient at one of a layer's edges, and return it as it is."""
        with self.ledger.lock, aliasing.unobserved():
            if (step := self._open(grad)) is not None:
                node = aliasing.running_node()
                step.see(member.layer, side, grad, node)
                if self.ledger.watched % RECENT == 0:  # once in each span that findings look at
                    graph.survey(node, step.visited, self.ledger)
        return grad

    def compiled(
        self, member: Member, side: Side, grad: Tensor, total: Tensor, position: int
    ) -> None:
        """Take a gradient from a compiled graph, with its value's sum and place in the forward."""
        with self.ledger.lock, aliasing.unobserved():
            if (step := self._open(grad)) is None:
                return
            self.taps.check(member)
            if self.ledger.forwards.spent:
                self.ledger.forwards = Forwards()
            node, index = aliasing.running_node(), member.layer.index
            step.see_compiled(member.layer, side, grad, node, position)
            time = (2 * aliasing.node_number(node) + 1, position)
            forwards = self.ledger.forwards
            forwards.starts[index] = min(time, forwards.starts.get(index, time))
            forwards.sums.append(Sighting(time, (index,), _VALUES[side], total.clone()))

    def _parameter(self, tap: Tap, piece: Tensor) -> None:
        with self.ledger.lock:
            if (step := self._open(piece, in_hook=True)) is not None:
                with aliasing.unobserved(), torch.no_grad():
                    self._see_parameter(step, tap, piece)

    def _see_parameter(self, step: Step, tap: Tap, piece: Tensor) -> None:
        step.taught = True
        first = not self.ledger.checked
        if (grad := tap.so_far(piece, first)) is None:
            step.parameters.pop(tap, None)
            return
        if covers := [self._masks[name] for name in tap.names if name in self._masks]:
            grad = entries.zeroed(grad, covers[0])
        step.see_parameter(tap, tap.layers, grad)
        weight = tap.tensor() if first else None
        if weight is not None and not any("bias" in n.rpartition(".")[2] for n in tap.names):
            step.see_weight(tap, weight, bool(tap.names & self.ledger.intent.routed))

    def _now(self) -> tuple[int, int]:
        return 2 * aliasing.next_node_number(), next(self._order)

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether these are other values than the last: most inputs were just seen as outputs."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_inference():
            return False
        storage = tensor.untyped_storage()
        key = (tensor.storage_offset(), tensor.numel(), aliasing.version(tensor))
        if self._summed[0]() is storage and self._summed[1] == key:
            return False
        self._summed = weakref.ref(storage), key
        return True

    def _open(self, grad: Tensor, in_hook: bool = False) -> Step | None:
        """Return the running backward's step, if it is watched."""
        if not self.active or is_transformed(grad) or self._runs_beside(grad):
            return None
        if self._end() is None:  # the last backward is over, or has raised
            self._end = BackwardEnd.schedule(self._close)
            self._step = Step(watched=self.due, scale=scale_of(self.scaler))
            self._thread = threading.get_ident() if grad.is_cpu else None
            if self.due:
                self.taps.refresh(reorder=not in_hook)
                self.taps.start_step()
                self._masks = self._intentions.masks() if self.taps.sharded() else {}
                if not self.ledger.checked:
                    self._intentions.note_routes(compiled=False)
        return self._step if self._step.watched else None

    def _runs_beside(self, grad: Tensor) -> bool:
        """Whether another thread's backward came first. This one is then only counted."""
        if (end := getattr(self._beside, "end", None)) is not None and end() is not None:
            return True
        if self._end() is None or not grad.is_cpu or self._thread in (None, threading.get_ident()):
            return False
        self._beside.end = BackwardEnd.schedule(lambda: self._count(self.due))
        return True

    def _close(self) -> None:
        with self.ledger.lock, aliasing.unobserved(), torch.no_grad():
            step, self._step, self._end = self._step, Step(watched=False), lambda: None
            due = self.due
            # A forward that ran while no step was due has no edges: wait for the next.
            if step.watched and (step.edges or (step.parameters and not self._declined)):
                self._record(step)
                # After a backward for an input's gradient, as in a penalty, comes the real one.
                idle = bool(self.taps.taps) and not step.taught
                due = self._lingering = idle and not self._lingering
            self._count(due)
            if self.due:
                self.taps.refresh()

    def _count(self, still_due: bool) -> None:
        with self.ledger.lock:
            self.ledger.steps += 1
            self.due = still_due or self.ledger.steps % self.ledger.every == 0

    def _record(self, step: Step) -> None:
        ledger = self.ledger
        ledger.record(step)
        self._intentions.note()
        if step.compiled and (ledger.watched - 1) % RECENT == 0:
            self._intentions.note_routes(compiled=True)
        # A backward for the input's gradient alone says nothing of parameters.
        arrived = self.taps.take_arrivals() if step.taught else None
        ledger.note_parameters(self.model, self.members, arrived)
        self.taps.start_step()
