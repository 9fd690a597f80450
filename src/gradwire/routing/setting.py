"""What all the batches of one router share."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from gradwire.core.errors import RoutingError
from gradwire.core.names import describe, named_modules
from gradwire.core.private.modules import own_buffers
from gradwire.core.slots import Slot
from gradwire.routing.gates import Gates
from gradwire.routing.shares import Shares


class Setting:
    """The model, its gates and the router's options."""

    def __init__(
        self, model: nn.Module, shares: dict[Slot, Shares], batch_dim: int, allow_mixing: bool
    ) -> None:
        self.model, self.batch_dim, self.allow_mixing = model, batch_dim, allow_mixing
        self.excused: set[Shares] = set()
        """Parameters that a custom Function read under `unrouted`, since the last batch began."""
        self.gates = [Gates(slot, own, self.excused.__contains__) for slot, own in shares.items()]
        self.buffers = [own for module in model.modules() if (own := own_buffers(module))]
        self.before_block: Callable[[], None] | None = None
        self._names = {
            id(module): (name, module) for name, module in reversed(list(named_modules(model)))
        }

    def begin_block(self) -> None:
        """Get ready for a batch or an unrouted block."""
        if self.before_block is None:
            raise RoutingError("This router was removed. Make a new one with gw.route.")
        self.before_block()

    def sample(self) -> str:
        """Name one routed parameter, for a message about them all."""
        return f", such as {self.gates[0].slot.name!r}," if self.gates else ""

    def place(self, op: str) -> str:
        """Describe the running op, with the module that called it."""
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in self._names:
                return f"{op} in {describe(*self._names[id(frame.f_locals['self'])])}"
            frame = frame.f_back
        return op
