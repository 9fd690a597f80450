"""A tensor's *tag*: what is known about the examples that it holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire.tracking.owner_map import OwnerMap

REDUCED, MIXED, UNKNOWN = "reduced", "mixed", "unknown"

EARLIER_BATCH = "a tensor that has kept its graph from an earlier batch"
MARK_ADVICE = "state the example axis with gw.mark_examples(tensor, dim)"
MIXING_ADVICE = (
    "One example's rows then carry the gradient of the others' losses. Keep the examples apart. "
    "Or, to route, use gw.backward or accept that with gw.route(..., allow_mixing=True)."
)
PENALTY_ADVICE = "Compute a penalty under router.unrouted(), or outside a probe's batch."


def reduce_to_none(tag: object, protocol: object) -> tuple[Any, ...]:
    """A tag's `__reduce_ex__`, so that a copy or a pickle of a tagged tensor has no tag."""
    return type(None), ()


class Fault(NamedTuple):
    """The op at which examples stopped being separate.

    `kind` is `REDUCED` if the op summed over the examples, `MIXED` if it combined them in another
    way, and `UNKNOWN` if no rule says what it does. `reaches_parameter` says that a tracked
    parameter's gradient passes through the op.
    """

    kind: str
    op: str
    reaches_parameter: bool

    def __str__(self) -> str:
        if self.kind == UNKNOWN:
            return f"gradwire could not follow the examples through {self.op}"
        verb = "reduces over the examples" if self.kind == REDUCED else "mixes examples"
        return f"{self.op} {verb}"

    def advice(self) -> str:
        """Say what the user can do about it."""
        if self.kind == UNKNOWN:
            return f"If the examples are still apart after it, {MARK_ADVICE}."
        return MIXING_ADVICE


class ExampleTag(NamedTuple):
    """The tag of a tensor that was computed from examples.

    Attributes:
        examples: The example of each entry. `None` once they are lost; `fault` then says why.
        tokens: The token position of each entry, for each sequence that is followed.
        reaches_parameter: Whether the tensor's gradient goes on to a tracked parameter.
        guesses: The further inputs, such as `args[1]`, whose example axis is only assumed.
        fault: Where examples were mixed or lost on the way here.
    """

    examples: OwnerMap | None
    tokens: tuple[OwnerMap, ...] = ()
    reaches_parameter: bool = False
    guesses: tuple[str, ...] = ()
    fault: Fault | None = None

    def is_tentative(self) -> bool:
        """Whether this is a guess that no gradient relies on, so that it may simply be dropped."""
        return bool(self.guesses) and not self.reaches_parameter

    def is_regular(self) -> bool:
        """Whether the tag holds no tensor of ids. Only then can it be hashed and compared."""
        if self.examples is not None and self.examples.ids is not None:
            return False
        for owner_map in self.tokens:  # noqa: SIM110 (`all` is slower)
            if owner_map.ids is not None:
                return False
        return True

    def reaching(self, reaches_parameter: bool) -> "ExampleTag":
        """Return the tag with this value of `reaches_parameter`."""
        if reaches_parameter == self.reaches_parameter:
            return self
        fault = self.fault
        if fault is not None and not reaches_parameter:
            # Without a gradient, mixing that has left each entry its owner does no harm.
            is_harmless = fault.kind == MIXED and self.examples is not None
            fault = None if is_harmless else Fault(fault.kind, fault.op, False)
        return ExampleTag(self.examples, self.tokens, reaches_parameter, self.guesses, fault)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return reduce_to_none(self, protocol)


def lost(cause: str, reaches_parameter: bool) -> ExampleTag:
    """Return the tag of a tensor whose examples could not be followed through `cause`."""
    return ExampleTag(None, (), reaches_parameter, (), Fault(UNKNOWN, cause, reaches_parameter))


SHARED = "shared"
"""The tag of a tensor that the user has declared the same for every example."""
CONSTANT = "constant"
"""The tag of a tensor that holds no examples, although its `grad_fn` may suggest that it does.

Most constants have no tag at all.
"""

TagOf = Callable[[Any], ExampleTag | None]
"""Returns the tag of an op's argument, or `None` for anything that holds no examples."""
