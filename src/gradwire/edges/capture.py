"""Keep what crosses a module's edges."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from gradwire.core.calls import Depth, Proceed
from gradwire.core.errors import GradwireError, RoutingError, SelectionError, suggest
from gradwire.core.open_batches import apply_identity
from gradwire.core.private.aliasing import transforming, unobserved
from gradwire.edges import capture_traced
from gradwire.edges.attachment import Attachment, Entry
from gradwire.edges.boundary import cross
from gradwire.edges.chain import check_scaler
from gradwire.edges.fused import unfuse_around
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key, index_of, mirror
from gradwire.edges.nodes import edge, graft
from gradwire.edges.record import Gradients, Record
from gradwire.edges.station import Run, Station
from gradwire.edges.visit import Visit, each_once, is_differentiable
from gradwire.selection import select
from gradwire.selection.where import Where


def capture(
    model: nn.Module, where: Where = "", *, scaler: torch.amp.GradScaler | None = None
) -> "Capture":
    """Record the arguments, outputs and edge gradients of each call of the selected modules.

    A capture sits outside all rules. It works on a frozen model too: outputs then need a gradient.

    Args:
        model: The model, which may be wrapped by DDP or `torch.compile`.
        where: Which modules, as in `gw.select`. By default the model itself.
        scaler: Your `GradScaler`, for the recorded gradients to be unscaled.

    Raises:
        SelectionError: If `where` matches nothing.
    """
    selected = select(model, where)
    check_scaler(scaler)
    return Capture(model, selected, scaler)


class Capture(Attachment):
    """The handle that `capture` returns. Its records stay readable after `remove()`.

    `seen[name]` is the `Record` of a module's one call. Iterating gives the names that ran.
    """

    def __init__(self, model: nn.Module, selected: dict[str, nn.Module], scaler: Any) -> None:
        super().__init__("capture", model, selected)
        self._stations = {n: _Recorder(n, m, scaler) for n, m in selected.items()}
        with self._undo as undo:
            for station in self._stations.values():
                station.open()
                undo.callback(station.close)
                self._expect(station.entry)
            undo.callback(unfuse_around(model, selected.values()))
            self._undo = undo.pop_all()

    def calls(self, name: str) -> list[Record]:
        """Return the records of all the module's calls, in the order that they started."""
        if name not in self._stations:
            raise SelectionError(f"{name!r} is not captured.{suggest(str(name), self._stations)}")
        return list(self._stations[name].records)

    def clear(self) -> None:
        """Drop the records so far, as between the steps of a loop."""
        for station in self._stations.values():
            station.records.clear()

    def __getitem__(self, name: str) -> Record:
        records = self.calls(name)
        if len(records) == 1:
            return records[0]
        label = self._stations[name].label
        if records:
            raise GradwireError(
                f"{label} was called {len(records)} times. Use .calls({name!r}) for the list, or "
                ".clear() between steps."
            )
        why = self._uncalled.get(name, "run the forward while the capture is attached.")
        raise GradwireError(f"{label} has no recorded call: {why}")

    def __iter__(self) -> Iterator[str]:
        return (name for name, station in self._stations.items() if station.records)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __repr__(self) -> str:
        return f"Capture({', '.join(map(repr, self))})"


class _Recorder(Station):
    def __init__(self, name: str, module: nn.Module, scaler: Any) -> None:
        super().__init__(name, module, Depth.CAPTURE)
        self.entry, self.scaler = Entry(name, module), scaler
        self.records: list[Record] = []
        self.traced = capture_traced.Port(self)

    def plan(self) -> Record:
        record = Record(self.scaler)
        self.entry.ran = True
        self.records.append(record)
        return record

    def perform(
        self, plan: Any, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        first = plan._claim()
        try:
            if transforming():
                raise GradwireError(
                    f"{self.label} is captured, but tensors cannot leave a torch.func transform. "
                    "Return them from the function, or remove the capture."
                )
            return cross(_Recording(self.label, plan, first), proceed, args, kwargs)
        except BaseException:
            if first and plan in self.records:
                self.records.remove(plan)
            raise

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return cross(capture_traced.Recording(self.label, self.traced), proceed, args, kwargs)


class _Recording(Visit):
    """A rerun takes no values, but builds the same graph."""

    def __init__(self, label: Label, record: Record, first: bool) -> None:
        self.label, self.record, self.first = label, record, first

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        if self.first:
            with unobserved():
                copies = each_once(keys, tensors, lambda key, tensor: tensor.detach().clone())
            self.record._call = mirror((args, kwargs), iter(copies))
        if not torch.is_grad_enabled():
            return tensors
        tensors = self.record._as_first_passed(tensors)

        def change(key: Key, tensor: Tensor) -> Tensor:
            note = functools.partial(_note, self.record._gradients, index_of(tensor, tensors))
            return edge(tensor, note, observes=True) if tensor.requires_grad else tensor

        return each_once(keys, tensors, change)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        kept: dict[int, Tensor] = {}

        def change(key: Key, tensor: Tensor) -> Tensor:
            at = index_of(tensor, tensors)
            if not (torch.is_grad_enabled() and is_differentiable(tensor)) or tensor.is_inference():
                with unobserved():
                    kept[at] = tensor.detach().clone()
                return tensor
            sole = _SolePath(self.label)

            def step(given: Sequence[Tensor], whole: bool) -> Sequence[Tensor]:
                if not whole:
                    sole.required = True
                    return given
                kept[at] = copy = given[0].clone().requires_grad_()
                note = functools.partial(self.record._gradients.note, True, at)
                copy.register_hook(unserializable_hook(note))
                return [graft(copy if given[0] is tensor else sole.after(copy), given[0])]

            return apply_identity([tensor], step)[0]

        aliases = each_once(keys, tensors, change)
        if self.first:
            self.record._output = mirror(output, (kept[index_of(t, tensors)] for t in tensors))
        return aliases


class _SolePath:
    """Routing sends no gradient back through the captured copy of a tensor that has no examples."""

    def __init__(self, label: Label) -> None:
        self.label, self.required = label, False
        self.from_model: Tensor | None = None

    def after(self, copy: Tensor) -> Tensor:
        copy.register_hook(unserializable_hook(functools.partial(_SolePath.check, self)))
        return edge(copy, self.note)

    def note(self, grad: Tensor) -> Tensor:
        self.from_model = grad
        return grad

    def check(self, grad: Tensor | None) -> None:
        expected, self.from_model = self.from_model, None
        if self.required and grad is not expected:
            raise RoutingError(
                f"A loss uses the captured output of {self.label}, which is computed from routed "
                "parameters alone, so its gradient belongs to no example. Compute that loss in a "
                "forward of its own, under `with router.unrouted():`."
            )


def _note(gradients: Gradients, at: int, grad: Tensor) -> Tensor:
    gradients.note(False, at, grad)
    return grad
