"""Python objects that a compiled backward can find again from a tensor input."""

import itertools
from contextlib import nullcontext
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_holders: WeakValueDictionary[int, "Ticketed"] = WeakValueDictionary()
_numbers = itertools.count()


class Ticketed:
    """A graph takes `ticket` as data, so a new object does not cause a new compilation."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        _holders[self.number] = self

    def new_ticket(self, owning: bool) -> Tensor:
        """Return a tensor that names this object. If `owning`, any alias of it keeps that alive."""
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            ticket = torch.scalar_tensor(self.number, dtype=torch.int64, device="cpu")
        if owning:
            vars(ticket.untyped_storage())["_gradwire_holder"] = self
        return ticket


def holder(ticket: Tensor) -> Ticketed:
    """Return the object that a ticket names."""
    return _holders[int(ticket)]
