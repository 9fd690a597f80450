"""What one optimizer step must leave as it was."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.torch_compat.optimizers import has_step_hooks

# The per-entry state that PyTorch's optimizers start at zero.
_STARTS_AT_ZERO = frozenset(
    {"momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"}
    | {"square_avg", "acc_delta", "grad_avg", "prev"}
)
_ENTRYWISE = frozenset(
    {"SGD", "ASGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SparseAdam"}
    | {"Adagrad", "Adadelta", "RMSprop", "Rprop"}
)


def entry_state(state: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """Pick from one parameter's optimizer state the tensors with a number for each entry."""
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step"
    }


class GuardedStep:
    """One call of `Optimizer.step`. Guards say what to `keep` and `zero`; `restore` does it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.ids = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self.thread = threading.get_ident()
        self.in_closure = False
        kind = type(optimizer)
        self.builtin = getattr(torch.optim, kind.__name__, None) is kind
        self.entrywise = self.builtin and kind.__name__ in _ENTRYWISE
        """Whether no entry's gradient can affect another entry's update."""
        self.skips_without_grad = self.builtin and kind is not torch.optim.LBFGS
        """Whether a parameter without a gradient is sure to stay as it is."""
        self.skips_without_grad &= not has_step_hooks(optimizer)
        self._state = optimizer.state
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._kept: list[Callable[[], None]] = []
        self._held: list[Callable[[], None]] = []
        self._zeros: list[tuple[Tensor, EntryMask]] = []

    def hide(self, parameter: Tensor) -> None:
        """Have the optimizer skip a parameter, if it will: no copy, no update and no state."""
        if self.skips_without_grad and parameter.grad is not None:
            self._hidden.append((parameter, parameter.grad))
            parameter.grad = None

    def keep(self, parameter: Tensor, cover: EntryMask, *, state: bool = False) -> None:
        """Leave the entries as they are now, and with `state` their optimizer state too."""
        if cover.whole:
            self.hide(parameter)
        if self.skips_without_grad and parameter.grad is None:
            return
        undo = self._kept if state else self._held
        undo.append(partial(entries.put_, parameter, cover, entries.copy(parameter, cover)))
        if state:
            now = entry_state(self._state.get(parameter, {}), parameter)
            copies = {key: self._copy(value, cover) for key, value in now.items()}
            undo.append(partial(self._put_state, parameter, cover, copies))

    def zero(self, parameter: Tensor, cover: EntryMask) -> None:
        """Leave the entries at zero, whatever `keep` says of them."""
        self._zeros.append((parameter, cover))

    def restore(self) -> None:
        """Undo what the optimizer has done to the entries since they were named."""
        kept, self._kept = self._kept, []
        for undo in kept:
            undo()
        self.abandon()

    def abandon(self) -> None:
        """Restore after a step that raised. Idle entries may have been loaded since: leave them."""
        self._kept.clear()
        while self._held:
            self._held.pop()()
        while self._zeros:
            entries.zero_(*self._zeros.pop())
        while self._hidden:
            parameter, grad = self._hidden.pop()
            if parameter.grad is None:
                parameter.grad = grad

    @staticmethod
    def _copy(value: Tensor, cover: EntryMask) -> Tensor:
        return entries.copy(value.to_dense() if value.is_sparse else value, cover)

    def _put_state(self, parameter: Tensor, cover: EntryMask, copies: dict[str, Tensor]) -> None:
        state = self._state.get(parameter, {})
        for key, value in entry_state(state, parameter).items():
            dense = value.to_dense() if value.is_sparse else value
            if key in copies:
                entries.put_(dense, cover, copies[key])
            elif key in _STARTS_AT_ZERO:
                entries.zero_(dense, cover)
            if value.is_sparse:  # SGD's momentum for a sparse embedding
                state[key] = dense.to_sparse(value.sparse_dim())
