"""Save entries before an optimizer step, and put them back after it."""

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
        self._optimizer = weakref.ref(optimizer)  # it is the weak key of this step
        self.ids = {id(p) for group in optimizer.param_groups for p in group["params"]}
        """The ids of the optimizer's parameters."""
        self.thread = threading.get_ident()
        self.in_closure = False
        kind = type(optimizer)
        self.builtin = getattr(torch.optim, kind.__name__, None) is kind
        """Whether the optimizer is one of PyTorch's own, and not a subclass."""
        self.entrywise = self.builtin and kind.__name__ in _ENTRYWISE
        """Whether no entry's gradient can affect another entry's update."""
        self.skips_without_grad = self.builtin and kind is not torch.optim.LBFGS
        """Whether a parameter without a gradient is sure to stay as it is."""
        self.skips_without_grad &= not has_step_hooks(optimizer)
        self._state = optimizer.state
        self._taken_grads: list[tuple[Tensor, Tensor]] = []
        self._undo_with_state: list[Callable[[], None]] = []
        self._undo_values: list[Callable[[], None]] = []
        self._zeros: list[tuple[Tensor, EntryMask]] = []

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Read it only while it is stepping."""
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def skip(self, parameter: Tensor) -> None:
        """Take a parameter's gradient away for the step, if the optimizer will then skip it."""
        if self.skips_without_grad and parameter.grad is not None:
            self._taken_grads.append((parameter, parameter.grad))
            parameter.grad = None

    def keep(self, parameter: Tensor, mask: EntryMask, *, state: bool = False) -> None:
        """Leave the entries as they are now, and with `state` their optimizer state too."""
        if mask.whole:
            self.skip(parameter)
        if self.skips_without_grad and parameter.grad is None:
            return
        undo = self._undo_with_state if state else self._undo_values
        undo.append(partial(entries.put_, parameter, mask, entries.copy(parameter, mask)))
        if state:
            now = entry_state(self._state.get(parameter, {}), parameter)
            copies = {key: self._copy(value, mask) for key, value in now.items()}
            undo.append(partial(self._put_state, parameter, mask, copies))

    def zero(self, parameter: Tensor, mask: EntryMask) -> None:
        """Leave the entries at zero, whatever `keep` says of them."""
        self._zeros.append((parameter, mask))

    def restore(self) -> None:
        """Undo what the optimizer has done to the entries since they were named."""
        kept, self._undo_with_state = self._undo_with_state, []
        for undo in kept:
            undo()
        self.abandon()

    def abandon(self) -> None:
        """Restore, some time after a step that raised.

        Entries kept with their optimizer state are left alone: unlike a hold, their guard does not
        see a checkpoint being loaded, and restoring them could overwrite one.
        """
        self._undo_with_state.clear()
        while self._undo_values:
            self._undo_values.pop()()
        while self._zeros:
            entries.zero_(*self._zeros.pop())
        while self._taken_grads:
            parameter, grad = self._taken_grads.pop()
            if parameter.grad is None:
                parameter.grad = grad

    @staticmethod
    def _copy(value: Tensor, mask: EntryMask) -> Tensor:
        return entries.copy(value.to_dense() if value.is_sparse else value, mask)

    def _put_state(self, parameter: Tensor, mask: EntryMask, copies: dict[str, Tensor]) -> None:
        state = self._state.get(parameter, {})
        for key, value in entry_state(state, parameter).items():
            dense = value.to_dense() if value.is_sparse else value
            if key in copies:
                entries.put_(dense, mask, copies[key])
            elif key in _STARTS_AT_ZERO:
                entries.zero_(dense, mask)
            if value.is_sparse:  # SGD's momentum for a sparse embedding
                state[key] = dense.to_sparse(value.sparse_dim())
