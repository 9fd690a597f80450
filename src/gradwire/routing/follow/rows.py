"""What is known about a tensor that was computed from examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.routing.follow.tracks import Track

REDUCED, MIXED, UNKNOWN = "reduced", "mixed", "unknown"
SHARED = False
"""The tag of a tensor that the user says has no example axis."""
CONSTANT = ""
"""The tag of a tensor that carries no examples, though its graph may suggest that it does."""


def left_behind(tag: object, protocol: object) -> tuple[Any, ...]:
    """A `__reduce_ex__` by which a copy of a tagged tensor gets `None` for its tag."""
    return type(None), ()


class Fault(NamedTuple):
    """Where examples stopped being separate. `crossed`: a routed gradient passes that place."""

    kind: str
    op: str
    crossed: bool

    def __str__(self) -> str:
        if self.kind == UNKNOWN:
            return f"gradwire could not follow the examples through {self.op}"
        verb = "reduces over the examples" if self.kind == REDUCED else "mixes examples"
        return f"{self.op} {verb}"


class Rows(NamedTuple):
    """The tag of a tensor that carries examples.

    `example` is `None` once they are lost. `live` says that a routed parameter lies upstream.
    `guesses` names the further inputs whose example axis is assumed, and not yet confirmed.
    """

    example: Track | None
    tokens: tuple[Track, ...] = ()
    live: bool = False
    guesses: tuple[str, ...] = ()
    fault: Fault | None = None

    def hint(self) -> bool:
        """Whether this is a guess that nothing relies on, to be dropped at the first doubt."""
        return bool(self.guesses) and not self.live

    def alive(self, live: bool) -> "Rows":
        """Return the tag with another `live`."""
        if live == self.live:
            return self
        fault = self.fault
        if fault is not None and not live:
            fault = Fault(fault.kind, fault.op, False)
        return Rows(self.example, self.tokens, live, self.guesses, fault)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return left_behind(self, protocol)


RowsOf = Callable[[Any], Rows | None]
"""Looks up an argument's tag; gives `None` for anything that carries no examples."""


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensors that an op reads."""
    found = []
    for arg in (*args, *[v for k, v in kwargs.items() if k != "out"]) if kwargs else args:
        if isinstance(arg, Tensor):
            found.append(arg)
        elif isinstance(arg, (tuple, list)):
            found.extend(tensors_in(tuple(arg), {}))
    return found


def replaced(value: Any, swap: Callable[[Tensor], Any]) -> Any:
    """Return an op's arguments or results with each tensor passed through `swap`."""
    if isinstance(value, Tensor):
        return swap(value)
    if isinstance(value, dict):
        return {key: replaced(item, swap) for key, item in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and tensors_in(value, {})):
        items = [replaced(item, swap) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    return value
