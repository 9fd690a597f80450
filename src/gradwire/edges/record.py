"""What a capture keeps of one call."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwire.core.private.scaling import scale_of
from gradwire.edges.backward import unscaled
from gradwire.edges.detours import users_backward
from gradwire.edges.nests import find, index_of, mirror


class Gradients:
    """The gradients of a record's latest backward, by each tensor's position.

    The graph holds this and the record holds the graph, so this may not hold the record.
    """

    def __init__(self, scaler: Any) -> None:
        self.scaler, self.backward = scaler, -1
        self.inputs: dict[int, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}

    def note(self, is_output: bool, at: int, grad: Tensor | None) -> None:
        """Keep a copy of one gradient."""
        if self.backward != (now := users_backward()):
            self.backward, self.inputs, self.outputs = now, {}, {}
        if grad is not None:
            grad, scale = grad.detach(), scale_of(self.scaler)
            kept = grad.clone() if scale is None else unscaled(grad, scale)
            (self.outputs if is_output else self.inputs)[at] = kept


class Record:
    """One call of a captured module.

    Values are as they were at the time, whatever was done in place later. Gradients are those of
    the latest backward through the call, and `None` where none arrived.
    """

    def __init__(self, scaler: Any) -> None:
        self._gradients = Gradients(scaler)
        self._call: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        self._output: Any = None
        self._claimed = False
        self._unfinished: list[Tensor] | None = None
        self._pending: Callable[[], Any] | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments, with detached copies of their tensors."""
        return self._values()[0][0]

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments, with detached copies of their tensors."""
        return self._values()[0][1]

    @property
    def input(self) -> Any:
        """The first argument, by position or by keyword."""
        return _first(self._values()[0])

    @property
    def output(self) -> Any:
        """What the module returned. Its tensors are on the loss's path."""
        return self._values()[1]

    @property
    def grad_args(self) -> tuple[Any, ...]:
        """The gradients that the module sent to `args`, in their structure."""
        return self._sent()[0]

    @property
    def grad_kwargs(self) -> dict[str, Any]:
        """The gradients that the module sent to `kwargs`, in their structure."""
        return self._sent()[1]

    @property
    def grad_input(self) -> Any:
        """The gradient that the module sent to `input`."""
        return _first(self._sent())

    @property
    def grad_output(self) -> Any:
        """The gradients that arrived at `output`, in its structure."""
        return _fill(self.output, self._gradients.outputs)

    def _values(self) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], Any]:
        if self._pending is not None:  # a compiled graph's structures arrive as it returns
            (self._call, self._output), self._pending = self._pending(), None
        return self._call, self._output

    def _claim(self) -> bool:
        """Return whether this is the call's first run, which takes the values."""
        first, self._claimed = not self._claimed, True
        return first

    def _as_first_passed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Rejoin an argument that was passed twice, which a reentrant checkpoint makes two."""
        kept = find(self._call)[1]
        if len(kept) != len(tensors):
            return tensors
        joined = [tensors[index_of(copy, kept)] for copy in kept]
        return tensors if all(map(operator.is_, joined, tensors)) else joined

    def _sent(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _fill(self._values()[0], self._gradients.inputs)
        return args, kwargs

    def __repr__(self) -> str:
        shapes = ", ".join(str(tuple(t.shape)) for t in find(self.output)[1] if not t.is_nested)
        return f"Record(output: {shapes}; {len(self._gradients.outputs)} with a gradient)"


def _first(call: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return next(iter(call[0] or call[1].values()), None)


def _fill(values: Any, grads: dict[int, Tensor]) -> Any:
    tensors = find(values)[1]
    return mirror(values, iter([grads.get(index_of(t, tensors)) for t in tensors]), blank=True)
