"""Find the number by which a batch's loss differs from the sum of its rows' own losses.

A `Trainer`'s settings do not say: a model may divide by `num_items_in_batch` or ignore it, and
`compute_loss` may be the user's. The loss's autograd graph shows what was really done.
"""

import math
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradwire.core.errors import GradwireError
from gradwire.torch_compat.autograd import function_of
from gradwire.torch_compat.nodes import op_of, results_of, saved_argument

_Edge = tuple[Any, int]

_UNCHANGED = {"neg", "rsub", "clone", "to_copy", "alias", "view", "squeeze", "unsqueeze"}
_POINTWISE_LOSSES = {
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_MEAN = 1  # `at::Reduction::Mean`
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.", "deepspeed.runtime.zero.", "gradwire.")
"""Their custom functions hand a module's outputs on, and only mark the place in the backward."""


class LossFactors:
    """Reads the losses of one run.

    Means count as sums, and a number that scales the whole loss belongs to the factor. If the loss
    adds several terms, their weights stay in the row's own loss, and the first term's divisor is
    the factor's. That is the same for every batch only if the divisors keep their proportions.
    """

    def __init__(self) -> None:
        self._proportions: set[float] | None = None

    def of(self, loss: Tensor, ranks: int = 1) -> float:
        """Return a loss's factor. A term may be multiplied by `ranks`, to undo DDP's mean."""
        factors = _factors((loss.grad_fn, loss.output_nr), True, ranks) if loss.grad_fn else []
        if not factors:
            return 1.0
        proportions = {float(f"{factor / factors[0]:.5g}") for factor in factors}
        if self._proportions not in (None, proportions):
            raise GradwireError(
                "The loss adds terms that are divided by different counts, so a row's part of it "
                "depends on the other rows. Divide all terms by the same number."
            )
        self._proportions = proportions
        return factors[0]


def _shape(edge: _Edge) -> tuple[int, ...]:
    return tuple(results_of(edge[0])[edge[1]].shape)


def _factors(edge: _Edge, is_whole: bool, ranks: int) -> list[float]:
    """Return the factor of each term behind an edge.

    `is_whole` says that the edge is the whole loss, and not one of several terms that are added.
    """
    node, is_total = edge[0], _shape(edge) == ()
    op = op_of(node.name())
    inputs = [behind for behind in node.next_functions if behind[0] is not None]

    def behind(factor: float, ranks: int = ranks) -> list[float]:
        return [factor * each for each in _factors(inputs[0], is_whole, ranks)] if factor else []

    if isinstance(node, BackwardCFunction):
        totals = [each for each in inputs if _shape(each) == ()]
        if is_total and function_of(node).__module__.startswith(_WRAPPERS) and len(totals) == 1:
            return _factors(totals[0], is_whole, ranks)
    elif op in _UNCHANGED or op in ("sum", "nansum"):
        return behind(1)
    elif op == "mean":
        return behind(math.prod(_shape(edge)) / max(math.prod(_shape(inputs[0])), 1))
    elif op in ("add", "sub", "stack", "cat") and all(map(_is_total, inputs)):
        # A stack of one is a batch of one row, whose own weight is no factor of the whole.
        is_whole = is_whole and len(inputs) == 1 and op in ("add", "sub")
        return [factor for each in inputs for factor in _factors(each, is_whole, ranks)]
    elif op in ("mul", "div") and len(inputs) == 1 and (number := _constant(node, op)) is not None:
        if op == "div":
            return behind(1 / (number or 1))  # a count of zero goes with a gradient of no use
        return behind(number, 1) if is_whole or number in (0, ranks) else behind(1)
    elif is_total and (op in _POINTWISE_LOSSES or op in ("nll_loss", "nll_loss2_d")):
        if saved_argument(node, "reduction") != _MEAN:
            return [1.0]
        if op in _POINTWISE_LOSSES:
            return [1 / max(math.prod(_shape(inputs[0])), 1)]
        return [1 / (float(saved_argument(node, "total_weight")) or 1)]
    if is_total:
        raise GradwireError(
            f"The loss comes from {node.name()}, which does not show how it averages over the "
            "rows. In compute_loss, end with a sum or a mean of the rows' or tokens' losses, "
            "outside compiled code."
        )
    return [1.0]


def _is_total(edge: _Edge) -> bool:
    """Whether a tensor is one number, also if it was given an axis so that it can be joined."""
    while op_of(edge[0].name()) in _UNCHANGED and math.prod(_shape(edge)) == 1 and _shape(edge):
        edge = edge[0].next_functions[0]
    return _shape(edge) == ()


def _constant(node: Any, op: str) -> float | None:
    """Return the size of the one number by which a node multiplies or divides, if it has one."""
    if node.next_functions[0][0] is None and op == "div":
        return None
    value = saved_argument(node, "self" if node.next_functions[0][0] is None else "other")
    if isinstance(value, Tensor) and value.ndim:
        # Beside the rows' losses it has a value for each row, also if there is just one row.
        other = next(behind for behind in node.next_functions if behind[0] is not None)
        if value.numel() != 1 or not _is_total(other):
            return None
    return abs(float(value))
