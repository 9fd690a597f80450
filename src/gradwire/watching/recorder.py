"""Turn what the probes and parameter hooks see into steps: one for each backward."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core import entries
from gradwire.core.cover import Cover
from gradwire.core.private import aliasing
from gradwire.core.private.tensors import is_transformed
from gradwire.core.private.watching import BackwardEnd, undispatched
from gradwire.watching import intent, measure
from gradwire.watching.layers import Member
from gradwire.watching.ledger import RECENT, Ledger
from gradwire.watching.parameters import Tap, Taps
from gradwire.watching.step import Forwards, Side, Sighting, Step

_VALUES = {Side.GRAD_OUTPUT: Side.OUTPUT, Side.GRAD_INPUT: Side.INPUT}


class Recorder:
    """Decides which steps are watched, and writes those into the ledger."""

    def __init__(self, model: nn.Module, members: list[Member], ledger: Ledger) -> None:
        self.model, self.members, self.ledger = model, members, ledger
        self.scaler: Any = None
        self.updates: Any = None  # kept here, so that it lives as long as the model is watched
        self.active = self.due = True
        self.taps = Taps(members, self._parameter)
        self._declined = False
        self._forwards = Forwards()
        self._step = Step(watched=False)
        self._end: Callable[[], object] = lambda: None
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
        if first_run and self.due:
            if self._forwards.spent or not self._forwards.starts:
                self._forwards = Forwards()
                intent.note(self.model, self.members, self.ledger.intent)
            self._forwards.starts.setdefault(member.layer.index, self._now())
        self.taps.check(member)

    def values(self, member: Member, side: Side, tensors: Sequence[Tensor]) -> None:
        """Take a layer's input or output, in case the gradient turns out non-finite."""
        with aliasing.unobserved():
            for tensor in tensors if self.due else ():
                if type(tensor) is Tensor and tensor.is_floating_point() and self._is_new(tensor):
                    with undispatched():
                        total = measure.total(tensor)
                    self._forwards.sums.append(
                        Sighting(self._now(), (member.layer.index,), side, total)
                    )

    def gradient(self, member: Member, side: Side, grad: Tensor) -> Tensor:
        """Take the gradient at one of a layer's edges, and return it as it is."""
        with self.ledger.lock, aliasing.unobserved():
            if (step := self._open(grad)) is not None:
                node = aliasing.running_node()
                step.see(member.layer, side, grad, node)
                if self.ledger.watched % RECENT == 0:  # once in each span that findings look at
                    intent.note_taps(node, step.visited, self.ledger.intent)
        return grad

    def compiled(
        self, member: Member, side: Side, grad: Tensor, total: Tensor, position: int
    ) -> None:
        """Take a gradient from a compiled graph, with its value's sum and place in the forward."""
        with self.ledger.lock, aliasing.unobserved():
            if (step := self._open(grad)) is None:
                return
            self.taps.check(member)
            if self._forwards.spent:
                self._forwards = Forwards()
            node, index = aliasing.running_node(), member.layer.index
            step.see_compiled(member.layer, side, grad, node, position)
            time = (2 * aliasing.node_number(node) + 1, position)
            starts = self._forwards.starts
            starts[index] = min(time, starts.get(index, time))
            self._forwards.sums.append(Sighting(time, (index,), _VALUES[side], total.clone()))

    def _parameter(self, tap: Tap, piece: Tensor) -> None:
        with self.ledger.lock, aliasing.unobserved(), torch.no_grad():
            if (step := self._open(piece, in_hook=True)) is None:
                return
            step.arrived |= tap.names
            first = not self.ledger.watched
            if (grad := tap.so_far(piece, first)) is None:
                step.parameters.pop(tap, None)
                return
            if covers := [self._masks[name] for name in tap.names if name in self._masks]:
                grad = entries.zeroed(grad, covers[0])
            weight = first and not any("bias" in name.rpartition(".")[2] for name in tap.names)
            step.see_parameter(tap, tap.layers, grad, tap.tensor() if weight else None)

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
        if not self.active or is_transformed(grad):
            return None
        if self._end() is None:  # the last backward is over, or has raised
            self._end = BackwardEnd.schedule(self._close)
            self._step = Step(watched=self.due)
            if self.due:
                self.taps.refresh(reorder=not in_hook)
                self.taps.start_step()
                self._masks = intent.masks(self.model) if self.taps.sharded() else {}
        return self._step if self._step.watched else None

    def _close(self) -> None:
        ledger = self.ledger
        with ledger.lock, aliasing.unobserved(), torch.no_grad():
            step, self._step, self._end = self._step, Step(watched=False), lambda: None
            # A forward that ran while no step was due has no edges: wait for the next.
            if step.watched and (step.edges or (step.parameters and not self._declined)):
                self._record(step)
                self.due = False
            ledger.steps += 1
            self.due |= ledger.steps % ledger.every == 0
            if self.due:
                self.taps.refresh()

    def _record(self, step: Step) -> None:
        ledger, scale = self.ledger, None
        if self.scaler is not None and self.scaler.is_enabled():
            scale = self.scaler.scale(torch.ones((), device=step.device))
        ledger.record(step, self._forwards, scale)
        self._forwards.spent = True
        intent.note(self.model, self.members, ledger.intent)
        found = [(m.layer.index, n, p) for m in self.members for n, p in m.parameters()]
        free = [(i, n) for i, n, p in found if p.requires_grad and n not in ledger.intent.frozen]
        ledger.owners = {index for index, _, _ in found}
        ledger.trainable = {index for index, _ in free}
        # A backward for the input's gradient alone says nothing of parameters.
        if step.arrived:
            ledger.note_missing((name for _, name in free), step.arrived)
        self.taps.start_step()
