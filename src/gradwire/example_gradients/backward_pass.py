"""One backward through a probe's batch: it collects the terms, and settles each gate."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import functional as F

from gradwire.core.errors import RoutingError
from gradwire.core.tensors import entries
from gradwire.core.tensors.entry_mask import EntryMask
from gradwire.core.tensors.shards import is_sharded
from gradwire.example_gradients.across_ranks import Held, Share, held_of
from gradwire.example_gradients.batch_figures import BatchFigures
from gradwire.example_gradients.late_gradients import parameter_behind
from gradwire.example_gradients.measuring import measure, of_nothing
from gradwire.example_gradients.owners import Owners, sum_by_bin
from gradwire.example_gradients.parameter_figures import Wanted
from gradwire.example_gradients.plain_calls import check_plain_call
from gradwire.example_gradients.request import Request
from gradwire.example_gradients.targets import GatesByPartition, Target
from gradwire.example_gradients.terms import SoleOwnerTerms, StackTerm, Term, UseTerm, wide
from gradwire.torch_compat.autograd import backward_id


class BackwardPass:
    """The state of one outermost backward. Only autograd keeps it alive.

    `region` has the entries that the weights apply to. `measured` is `region` without held
    or frozen entries. `shared` names the parameters whose gate may run several times, under
    reentrant checkpoints. Those are measured as the backward ends.

    Attributes:
        is_late: Whether gates send nothing, and `late_gradient` gives their weighted sums.
        late_gates: Those gates, each with its parameter.
    """

    def __init__(
        self,
        request: Request,
        owners: Owners,
        figures: BatchFigures,
        region: Mapping[str, EntryMask],
        measured: Mapping[str, EntryMask],
        shared: set[str],
    ) -> None:
        self.request, self.owners, self.figures = request, owners, figures
        self.has_terms = self.is_late = False
        self.late_gates: dict[Any, Tensor] = {}
        self._region, self._measured, self._shared = region, measured, shared
        self._waiting: dict[tuple[Any, int], list[Term]] = {}  # by gate and backward
        self._kept: defaultdict[Any, list[Term]] = defaultdict(list)
        self._weights: Tensor | None = None
        self.gate_of = GatesByPartition()
        self._lock = threading.RLock()  # each device has a thread

    def add(self, gate: Any, terms: Iterable[Term]) -> None:
        """Leave terms for a gate that the running backward will reach."""
        name = gate.partition.name
        with self._lock:
            if name in self.figures.measured or self._weights is not None:
                raise RoutingError(
                    f"Parameter {name!r} gets its gradient in several parts, from backwards inside "
                    "this one, so gw.per_example cannot add them up. Use checkpoints with "
                    "use_reentrant=False."
                )
            self._waiting.setdefault((gate, backward_id()), []).extend(terms)
            self.has_terms = True

    def add_for_owner(
        self, gate: Any, owner: int, gradient: Callable[[], Tensor], is_in_total: bool = True
    ) -> None:
        """Do `add` for a use that has one owner."""
        with self._lock:
            self.add(gate, [])
            terms = self._waiting[gate, backward_id()]
            if not (terms and isinstance(terms[0], SoleOwnerTerms)):
                zero = wide(torch.zeros((), dtype=gate.dtype, device=gate.device))
                terms.insert(0, SoleOwnerTerms(zero.expand(gate.partition.shape)))
            assert isinstance(terms[0], SoleOwnerTerms)
            terms[0].add(owner, gradient, is_in_total)

    def direction(self, number: int, gate: Any) -> Tensor | None:
        """Return a gate's tensor in one direction, with zeros in the entries that do not count."""
        name = gate.partition.name
        if name not in self._measured or (dot := self.request.direction(number, name)) is None:
            return None
        dot = dot if (layout := gate.partition.gradient_layout) is None else layout.take(dot)
        dot, mask = wide(dot.to(gate.device, non_blocking=True)), _own(self._measured, gate)
        return dot if mask.whole else dot.where(mask.on(dot.device), 0)

    def add_token_dots(self, term: UseTerm, target: Target) -> None:
        """Add a use's part of the dot products, by token."""
        owners, count = self.owners, len(self.request.dot)
        for number in range(count):
            direction = target.direction(term, functools.partial(self.direction, number))
            if direction is None:
                continue
            if len(copies := {self._copies(gate) for gate in target.gates}) > 1:
                raise RoutingError(
                    f"{term.reader} is combined with a parameter that is split in another way, so "
                    "token_dots cannot be added up over the ranks. Use dots."
                )
            for tag, shape, products in term.products(direction):
                bins = owners.token_bins(tag, shape, term.reader)
                products = products.real.sum_to_size(bins.shape).flatten()
                part = sum_by_bin(products, bins.flatten(), owners.count * owners.length)
                part = part.view(owners.count, owners.length, 1) / max(copies)
                with self._lock:
                    self.figures.add_to_sum("token_dots", F.pad(part, (number, count - 1 - number)))

    def _held(self, gate: Any) -> Held | None:
        """Say what this rank has of a gate's gradient, under tensor parallelism."""
        if self.figures.mesh is None:
            return None
        return held_of(gate.partition, self.figures.parameters[gate.partition.name])

    def _copies(self, gate: Any) -> int:
        """Count the ranks that have the same gradient at a gate."""
        held = self._held(gate)
        return int(self.figures.mesh.size()) if held and held.share is Share.COPY else 1

    def expects(self, gate: Any) -> bool:
        """Whether a use has come by for a gate, in the running backward."""
        return (gate, backward_id()) in self._waiting

    def settle(self, gate: Any) -> Tensor | None:
        """Measure a gate's terms, and return what they add to its parameter's gradient."""
        key, name = (gate, backward_id()), gate.partition.name
        if self.is_late:
            self.late_gates[gate] = parameter_behind(gate)
            self._kept[gate] += self._waiting.pop(key)
            return None
        with self._lock:
            if self.request.reweighs and self._weights is None and self.owners.count:
                # A barrier has kept this gate waiting for every use; see `handler.py`.
                for (other, _), terms in self._waiting.items():
                    self._measure(other, terms)
                self._weigh()
            terms = self._waiting.pop(key)
        if self._weights is not None and terms:
            return self._weighted(terms, self._weights, _own(self._region, gate))
        if name in self._shared:
            self._kept[gate] += terms
        elif (total := self._measure(gate, terms)) is not None:
            return total
        return _sum(term.total() for term in terms) if self.request.grad else None

    def _weigh(self) -> None:
        self.figures.join_ranks(self.owners.batch.checks)
        self._weights = self.figures.weights()

    def _wanted(self, gate: Any) -> Wanted:
        request, name, layout = self.request, gate.partition.name, gate.partition.gradient_layout
        numbers = range(0 if request.token_dots else len(request.dot))
        # A complex entry is projected as two real ones.
        shape = self._measured[name].shape
        shape = (*(shape or (1,)), 2) if gate.dtype.is_complex else shape
        project = request.project
        return Wanted(
            mask=_own(self._measured, gate),
            owners=self.owners.count,
            norms=request.norms,
            directions=[self.direction(number, gate) for number in numbers],
            gram=request.gram,
            keep=request.keep,
            squares=request.squares,
            projection=project.map_for(name, shape, layout, gate.device) if project else None,
            is_reweighed=request.reweighs,
            total=request.needs_total,
        )

    def _measure(self, gate: Any, terms: list[Term]) -> Tensor | None:
        """Record a parameter's figures, and return its plain gradient if that came for free."""
        name = gate.partition.name
        if name not in self._measured or not terms or not self.owners.count:
            return None
        wanted = self._wanted(gate)
        if (held := self._held(gate)) is not None:
            self.figures.held[name] = held
            # Terms are added up before they are squared. Copies are compared by their norms.
            wanted = wanted._replace(norms=True, keep=wanted.keep or held.share is Share.TERM)
        if 0 in wanted.mask.shape:  # an uneven split has left this rank no entries
            found = of_nothing(wide(torch.zeros((), dtype=gate.dtype, device=gate.device)), wanted)
        else:
            found = measure(terms, wanted)
        is_dense = not any(term.is_sparse for term in terms)
        if found.stack is not None and is_dense:  # it is smaller than the terms, and quicker
            is_whole = self._region[name].whole
            terms[:] = [
                StackTerm(found.stack, None if is_whole else _sum(t.total() for t in terms))
            ]
        total, found.total, found.stack = found.total, None, None
        with self._lock:
            self.figures.add(name, found, self._copies(gate))
        return total

    def _weighted(self, terms: list[Term], weights: Tensor, region: EntryMask) -> Tensor | None:
        weighted = _sum(term.weighted(weights) for term in terms)
        if region.whole or weighted is None or (plain := _sum(t.total() for t in terms)) is None:
            return weighted
        if not (weighted.is_sparse or plain.is_sparse):
            return weighted.where(region.on(weighted.device), plain)
        return _sum([entries.zeroed(weighted, ~region), entries.zeroed(plain, region)])

    def finish(self) -> None:
        """Measure the parameters that had to wait, as the backward ends."""
        for gate in list(self._kept):
            self._measure(gate, self._kept[gate] if self.is_late else self._kept.pop(gate))
        if self.is_late and self.owners.count:
            self._weigh()
        self.figures.join_ranks(self.owners.batch.checks)

    def late_gradient(self, gate: Any) -> Tensor | None:
        """Return what one of `late_gates` has kept back, after `finish`."""
        terms = self._kept.pop(gate)
        with torch.autocast(gate.device.type, enabled=False):
            if self._weights is None:
                return _sum(term.total() for term in terms)
            return self._weighted(terms, self._weights, _own(self._region, gate))


class OpenPasses:
    """The backwards that are running through a probe's batches, and its `PlainForwards`."""

    check_call = staticmethod(check_plain_call)

    def __init__(self) -> None:
        self.passes: WeakSet[BackwardPass] = WeakSet()

    def check_pass(self, reduction: object) -> None:
        """Called as a backward reaches a batch with this strategy. A probe accepts any."""

    def check_gradient(self, name: str) -> None:
        """See `PlainForwards`. A probe accepts any."""

    def at_gate(self, gate: Any, grad: Tensor | None) -> Tensor | None:
        """Return the whole gradient that passes a gate, given the part that autograd brought."""
        if grad is not None and is_sharded(grad):  # the gate of this rank's part has seen to it
            return grad
        expecting = [each for each in list(self.passes) if each.expects(gate)]
        if not expecting and grad is not None and grad.ne(0).any():
            raise RoutingError(
                f"A gradient reached parameter {gate.partition.name!r} from a backward inside this "
                "one, in which gw.per_example cannot tell the examples apart. Leave that parameter "
                "out of the probe's region."
            )
        with torch.autocast(gate.device.type, enabled=False):
            total = _sum([grad, *(each.settle(gate) for each in expecting)])
        is_dropped = expecting and not any(each.request.grad for each in expecting)
        # Even the zeros that a compiled graph sends would make `.grad` a tensor.
        return None if total is None or is_dropped else total.to(gate.dtype)


def _own(masks: Mapping[str, EntryMask], gate: Any) -> EntryMask:
    """Return the entries of a gate's parameter, or of this rank's part of it."""
    mask, layout = masks[gate.partition.name], gate.partition.gradient_layout
    return mask if layout is None else layout.take_entries(mask)


def _sum(parts: Iterable[Tensor | None]) -> Tensor | None:
    present = sorted((part for part in parts if part is not None), key=lambda part: part.is_sparse)
    return functools.reduce(torch.add, present) if present else None  # dense + sparse is allowed
