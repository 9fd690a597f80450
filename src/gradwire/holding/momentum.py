"""Clear the momentum of pruned entries that are let go."""

import gc
from collections.abc import Sequence
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.core.guarded_step import entry_state

# Second moments stay: zero there would make Adam's next steps several times too long.
_MOMENTA = ("momentum_buffer", "exp_avg")

KNOWN_OPTIMIZERS: WeakSet[Optimizer] = WeakSet()
"""Those that have stepped under a hold, or that a search found."""


def _states(parameter: Tensor) -> list[dict[str, Tensor]]:
    tables = (vars(optimizer).get("state") for optimizer in list(KNOWN_OPTIMIZERS))
    return [table[parameter] for table in tables if isinstance(table, dict) and parameter in table]


def clear(released: Sequence[tuple[Tensor, EntryMask]], search: bool) -> None:
    """Zero the momentum of these entries now, so that a checkpoint of the optimizer has it too.

    With `search`, also find an optimizer that has not stepped since the hold began. PyTorch keeps
    no list of optimizers, and a parameter does not know its own, so that takes a pass over the
    garbage collector's objects. Waiting for the next step instead would leave the momentum in a
    checkpoint that is saved before it.
    """
    if search and not all(_states(parameter) for parameter, _ in released):
        KNOWN_OPTIMIZERS.update(o for o in gc.get_objects() if issubclass(type(o), Optimizer))
    for parameter, mask in released:
        for state in _states(parameter):
            for key, value in entry_state(state, parameter).items():
                if key in _MOMENTA and value.is_sparse:
                    state[key] = entries.zeroed(value, mask)
                elif key in _MOMENTA:
                    entries.zero_(value, mask)
