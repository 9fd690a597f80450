"""Captures inside a compiled graph: custom ops that run Python as the graph does."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import apply_identity
from gradwire.core.private.aliasing import backward_id, next_node_number, node_number, running_node
from gradwire.core.private.compiler import constant
from gradwire.core.private.tracing import also_while_tracing
from gradwire.edges.copies import effect
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key, from_outline, index_of, outline
from gradwire.edges.record import Record
from gradwire.edges.station import is_replaying
from gradwire.edges.visit import Visit, each_once, is_differentiable

_numbers = itertools.count()
_ports: weakref.WeakValueDictionary[int, "Port"] = weakref.WeakValueDictionary()
_records: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_constant_outlines: dict[int, Any] = {}


class _Outlines:
    """The structures at each traced call, as attributes: Dynamo guards on none that it sets."""


class Port:
    """How a graph finds one module's capture. Its number is an input, so graphs can be shared."""

    def __init__(self, station: Any) -> None:
        self.station, self.outlines = weakref.ref(station), _Outlines()
        number = next(_numbers)
        with torch.inference_mode(False):
            self.number = _token(number)
            self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.calls: weakref.WeakKeyDictionary[Record, tuple[int, int, int]]
        self.calls = weakref.WeakKeyDictionary()
        """Each record's site, the autograd node number as it ran, and its own number."""
        _ports[number] = self


def _token(number: int) -> Tensor:
    return torch.tensor(number, device="cpu")


@constant
def _new_site() -> int:
    _define_ops()
    return next(_numbers)


class Recording(Visit):
    """The traced side of one call."""

    def __init__(self, label: Label, port: Port) -> None:
        self.label, self.port, self.site = label, port, _new_site()

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        self.call, self.count = outline((args, kwargs)), len(tensors)
        self.firsts = [index_of(tensor, tensors) for tensor in tensors]
        values = [tensor.detach() for tensor in tensors]
        self.token = torch.ops.gradwire.open_record(self.port.number, values, self.site)

        def change(key: Key, tensor: Tensor) -> Tensor:
            if not (torch.is_grad_enabled() and tensor.requires_grad):
                return tensor
            return _carry(tensor, self.token, None, False, index_of(tensor, tensors))

        return each_once(keys, tensors, change)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        firsts = [*self.firsts, *(self.count + index_of(tensor, tensors) for tensor in tensors)]
        shapes = (self.call, outline(output), firsts)
        effect(_set_outlines, self.port.outlines, f"site{self.site}", shapes)
        also_while_tracing(_remember, (self.site, shapes))
        token = torch.ops.gradwire.close_record(self.token, [t.detach() for t in tensors])

        def change(key: Key, tensor: Tensor) -> Tensor:
            frozen = is_differentiable(tensor) and not tensor.requires_grad
            anchor = self.port.anchor if frozen else None
            return _carry(tensor, token, anchor, True, index_of(tensor, tensors))

        return each_once(keys, tensors, change)


def _set_outlines(outlines: _Outlines, name: str, shapes: Any) -> None:
    setattr(outlines, name, shapes)


def _remember(site_and_shapes: tuple[int, Any]) -> None:
    _constant_outlines.update([site_and_shapes])


def _carry(tensor: Tensor, token: Tensor, anchor: Tensor | None, out: bool, at: int) -> Tensor:
    def step(given: Sequence[Tensor], whole: bool) -> Sequence[Tensor]:
        return [torch.ops.gradwire.carry(given[0], token, anchor, out, at)] if whole else given

    return apply_identity([tensor], step)[0]


def _open(number: Tensor, values: list[Tensor], site: int) -> Tensor:
    port = _ports.get(int(number))
    station = None if port is None else port.station()
    if port is None or station is None:
        return _token(-1)
    if backward_id() != -1 and not is_replaying():  # the compiled backward is recomputing
        node = node_number(running_node())
        later = [call[1:] for call in port.calls.values() if call[0] == site and call[1] > node]
        return _token(min(later)[1] if later else -1)
    record, _ = station.next_plan()
    if record is None:
        return _token(-1)
    own = port.calls[record][2] if record in port.calls else next(_numbers)
    port.calls[record], _records[own] = (site, next_node_number(), own), record
    if record._claim():
        copies = [value.clone() for value in values]
        record._pending = functools.partial(_build, port.outlines, site, copies)
        record._unfinished = copies
    return _token(own)


def _close(token: Tensor, values: list[Tensor]) -> Tensor:
    record = _records.get(int(token))
    if record is not None and record._unfinished is not None:
        record._unfinished.extend(value.clone() for value in values)
        record._unfinished = None
    return token.clone()


def _build(outlines: _Outlines, site: int, copies: list[Tensor]) -> Any:
    shapes = getattr(outlines, f"site{site}", _constant_outlines.get(site))
    if shapes is None:
        raise GradwireError(
            "Capturing a module that takes or returns objects, inside a checkpoint under "
            "torch.compile, needs torch 2.13 or later. Upgrade, or capture one of its layers."
        )
    call, output, firsts = shapes
    tensors = (copies[first] for first in firsts)
    return from_outline(call, tensors), from_outline(output, tensors)


def _copy(tensor: Tensor, token: Tensor, anchor: Tensor | None, out: bool, at: int) -> Tensor:
    return tensor.clone()


def _note(grad: Tensor, token: Tensor, out: bool, at: int) -> tuple[Tensor, Tensor]:
    if (record := _records.get(int(token))) is not None:
        record._gradients.note(out, at, grad)
    return grad.clone(), torch.zeros((), device="cpu")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.anchored, ctx.place = inputs[2] is not None, inputs[3:]


def _backward(ctx: Any, grad: Tensor) -> Any:
    # The op's results are on the path, or the compiler would drop it.
    grad, zero = torch.ops.gradwire.note(grad, *ctx.saved_tensors, *ctx.place)
    return (None, None, zero, None, None) if ctx.anchored else (grad, None, None, None, None)


@functools.cache
def _define_ops() -> None:
    def define(name: str, function: Any, fake: Any) -> Any:
        op = torch.library.custom_op(f"gradwire::{name}", function, mutates_args=())
        op.register_fake(fake)
        return op

    define("open_record", _open, lambda number, values, site: torch.empty_like(number))
    define("close_record", _close, lambda token, values: torch.empty_like(token))
    define("note", _note, lambda g, *_: (torch.empty_like(g), torch.zeros((), device="cpu")))
    define("carry", _copy, _copy).register_autograd(_backward, setup_context=_save)
