"""What the result of an autograd node reads, given what its operands read.

The rules here cover the usual ops, at a cost that does not depend on the tensors' sizes. A rule
returns `None` for a call that it does not cover, and that is left to `jacobians.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gradwire.loss_check import copying
from gradwire.loss_check.node_call import NodeCall
from gradwire.loss_check.sources import (
    ExamplesRead,
    as_comparison,
    as_total,
    merged,
    non_linear,
    reshaped,
    summed,
    with_grid,
)
from gradwire.torch_compat.nodes import is_pointwise, op_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ADDING = _names(
    "add neg clone to_copy copy alias where masked_fill expand native_dropout tril triu nan_to_num"
)
_RESHAPING = _names("view unsafe_view reshape_alias squeeze unsqueeze")
_SUMMING = _names("sum mean nansum")
_SELECTING = _names("amax amin max min median nanmedian kthvalue mode")
_COPYING = _names(
    "slice select split split_with_sizes unsafe_split unbind cat stack index index_select gather "
    "flip roll sort topk cumsum scatter scatter_add index_add index_put index_copy index_fill "
    "masked_select masked_scatter diagonal diag_embed trace repeat take unfold constant_pad_nd "
    "permute transpose t as_strided scatter_reduce embedding nll_loss nll_loss2_d"
)
_PRODUCTS = _names("mul div mm bmm mv dot addmm baddbmm addmv")
_LINEAR = _ADDING | _RESHAPING | _SUMMING | _SELECTING | _COPYING | {"sub", "rsub"}
_POINTWISE_LOSSES = _names(
    "dist mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits log_sigmoid leaky_relu prelu_kernel hardswish"
)
_ON_EACH_ITEM = (  # of a batch along axis 0, by the start of the name
    *_names("convolution avg_pool max_pool adaptive_ upsample native_group_norm grid_sampler"),
    *_names("scaled_dot_product reflection_pad replication_pad pixel_ im2_col"),
)


def cannot_couple(node: Any) -> bool:
    """Whether a node cannot couple examples, whatever its operands read."""
    if (op := op_of(node.name())) in _PRODUCTS:
        factors = [behind is not None for behind, _ in node.next_functions]
        return not (factors[1:] == [True] if op == "div" else factors[-2:] == [True, True])
    return op in _LINEAR or isinstance(node, BackwardCFunction)


def _pointwise(call: NodeCall) -> ExamplesRead:
    operands, op = call.present(), call.op
    subtracts = op == "add" and len({each.is_negated for each in operands}) > 1
    result = merged(operands, call.shape, compares=op not in _ADDING or subtracts)
    are_two = len(operands) == 2 and operands[0] is not operands[1]
    if are_two and result.may_mix and (subtracts or op in ("sub", "mul")):
        result = as_comparison(result)
    if len(operands) == 1 and (op in ("neg", "rsub") or (op == "sub" and call.operands[1])):
        return result._replace(is_negated=True)
    if op == "add" and len(operands) > 1:
        return as_total(result)._replace(is_negated=operands[0].is_negated)
    is_scaled = len(operands) == 1 and (op == "mul" or (op == "div" and call.operands[0]))
    return result if op in _LINEAR or is_scaled else non_linear(result, op)


def _pointwise_loss(call: NodeCall) -> ExamplesRead:
    operands = call.present()
    shape = torch.broadcast_shapes(*[each.shape for each in operands])
    result = non_linear(merged(operands, shape, compares=True), call.op)
    return result._replace(shape=call.shape) if call.shape else _total(result)


def _total(x: ExamplesRead) -> ExamplesRead:
    return as_total(reshaped(summed(x, range(len(x.shape))), ()))


def _reduction(call: NodeCall) -> ExamplesRead | None:
    (x,), op = call.present(), call.op
    dims = call.dims(len(x.shape))
    if op in _SELECTING and call.saved("dim") is not None and set(dims) & set(x.varying()):
        return None
    x = x if op in _LINEAR else non_linear(x, op)
    result = reshaped(summed(x, dims), call.shape)
    result = as_total(result) if op in _SUMMING or op in _SELECTING or "norm" in op else result
    return result if op in _LINEAR else non_linear(result, op)


def _softmax(call: NodeCall) -> ExamplesRead | None:
    if any(call.operands[1:]):  # a weight that was computed from examples
        return None
    x = call.present()[0]
    dims = call.dims(len(x.shape))
    if "norm" in call.op:
        dims = list(range(len(x.shape)))[-len(call.saved("normalized_shape")) :]
    return non_linear(summed(x, dims), call.op)._replace(shape=call.shape)


def _batch_norm(call: NodeCall) -> ExamplesRead:
    x = call.present()[0]
    dims = [d for d in range(len(x.shape)) if d != 1 and call.saved("training")]
    return non_linear(summed(x, dims), call.op)._replace(shape=call.shape)


def _nll_loss(call: NodeCall) -> ExamplesRead:
    x = call.present()[0]
    return reshaped(summed(x, [1]), call.shape) if call.shape else _total(x)


def _margin_loss(call: NodeCall) -> ExamplesRead:
    x = call.present()[0]
    terms = non_linear(summed(x, [len(x.shape) - 1]), call.op)
    return reshaped(terms, call.shape) if call.shape else _total(terms)


def _ctc_loss(call: NodeCall) -> ExamplesRead:
    return non_linear(reshaped(summed(call.present()[0], [0, 2]), call.shape), call.op)


def _along_an_axis(call: NodeCall) -> ExamplesRead | None:
    result = copying.along_an_axis(call)
    return result if result is None or call.op in _LINEAR else non_linear(result, call.op)


def _matrix_product(call: NodeCall) -> ExamplesRead | None:
    *added, left, right = call.operands
    factors = []
    if left is not None:
        factors.append(left._replace(grid=left.grid[..., None, :]))
    if right is not None:
        factors.append(right._replace(grid=right.grid.unsqueeze(-4)))
    terms = [x for x in added if x is not None]
    if factors:
        rank = len(call.shape) + 1
        if call.op == "cdist" or len(factors) == 2:
            products = non_linear(merged(factors, [1] * rank, compares=True), call.op)
        else:
            products = merged(factors, [1] * rank)
        total = summed(products, [rank - 2])
        terms.append(total._replace(grid=total.grid.squeeze(rank - 2)))
    return merged(terms, call.shape)


def _distances(call: NodeCall) -> ExamplesRead | None:
    left, right = call.operands
    right = right and right._replace(grid=right.grid.transpose(-2, -3))
    return _matrix_product(call._replace(op="cdist", operands=[left, right]))


def _on_each_item(call: NodeCall) -> ExamplesRead | None:
    operands = call.present()
    if call.op == "convolution" and any(call.operands[1:]):
        return None
    if not call.shape or any(x.varying() not in ([], [0]) for x in operands):
        return None
    if any(x.varying() and x.shape[0] != call.shape[0] for x in operands):
        return None
    ones = [1] * (len(call.shape) - 1)
    items = [x._replace(grid=x.grid.reshape(-1, *ones, 4)) for x in operands]
    return non_linear(merged(items, call.shape), call.op)


def _opaque_node(call: NodeCall) -> ExamplesRead:
    """Take a custom function, a compiled graph or a write into a view to keep examples apart."""
    for x in [*call.operands[call.output_nr : call.output_nr + 1], *call.operands]:
        if x is not None and x.shape == call.shape:
            return x
    for x in call.present():
        if not call.shape:
            return _total(merged(list(map(_total, call.present())), ()))
        leading = 1 + max([0, *x.varying()])
        if x.shape[:leading] == call.shape[:leading]:
            grid = x.grid.reshape(*x.grid.shape[:leading], *[1] * (len(call.shape) - leading), 4)
            return with_grid([x], grid, call.shape)
        for kept in range(leading, len(x.shape) + 1):  # as when a fused loss flattens the tokens
            if math.prod(x.shape[:kept]) == math.prod(call.shape):
                return reshaped(
                    x._replace(grid=x.grid.view(*x.grid.shape[:kept], 4), shape=x.shape[:kept]),
                    call.shape,
                )
    every = [summed(x, range(len(x.shape))) for x in call.present()]  # as after an all-gather
    return merged([x._replace(grid=x.grid.view(4)) for x in every], call.shape)


_NodeRule = Callable[[NodeCall], ExamplesRead | None]
_RULES: dict[str, _NodeRule] = {
    **dict.fromkeys(_ADDING, _pointwise),
    **dict.fromkeys(_POINTWISE_LOSSES, _pointwise_loss),
    **dict.fromkeys(_RESHAPING, lambda call: reshaped(call.present()[0], call.shape)),
    **dict.fromkeys(_SUMMING | _SELECTING, _reduction),
    **dict.fromkeys(_names("logsumexp var std prod norm linalg_vector_norm"), _reduction),
    **dict.fromkeys(_names("softmax log_softmax native_layer_norm fused_rms_norm"), _softmax),
    **dict.fromkeys(_names("native_batch_norm native_batch_norm_legit"), _batch_norm),
    **dict.fromkeys(_names("cudnn_batch_norm miopen_batch_norm"), _batch_norm),
    **dict.fromkeys(_names("nll_loss nll_loss2_d"), _nll_loss),
    **dict.fromkeys(_names("ctc_loss cudnn_ctc_loss"), _ctc_loss),
    **dict.fromkeys(_names("permute transpose t"), copying.permuted),
    **dict.fromkeys(
        _names("slice select index_select unbind split split_with_sizes"), copying.sliced
    ),
    **dict.fromkeys(_names("gather scatter flip roll sort topk cumsum glu"), _along_an_axis),
    **dict.fromkeys(_names("cumprod cummax cummin logcumsumexp"), _along_an_axis),
    **dict.fromkeys(_names("fft_r2_c fft_c2_c fft_c2_r"), _along_an_axis),
    **dict.fromkeys(_names("mm bmm addmm baddbmm"), _matrix_product),
    **dict.fromkeys(_names("cdist euclidean_dist"), _distances),
    "dot": lambda call: _total(_pointwise(call._replace(op="mul", shape=call.present()[0].shape))),
    "index": copying.indexed,
    **dict.fromkeys(_names("scatter_add index_add scatter_reduce"), copying.scattered),
    "cat": copying.cat,
    "stack": copying.joined,
    "constant_pad_nd": copying.padded,
    **dict.fromkeys(_names("multi_margin_loss multilabel_margin_loss"), _margin_loss),
    "as_strided": copying.view_of_a_written_tensor,
    "copy_slices": lambda call: (
        _opaque_node(call) if len(call.present()) == 1 and call.operands[0] else None
    ),
}


def by_rule(call: NodeCall) -> ExamplesRead | None:
    """Return what a result reads, or `None` if no rule covers the call."""
    if isinstance(call.node, BackwardCFunction):
        return _opaque_node(call)
    if call.op in _RULES:
        return _RULES[call.op](call)
    if is_pointwise(call.op):
        return _pointwise(call)
    return _on_each_item(call) if call.op.startswith(_ON_EACH_ITEM) else None


def after_unknown_op(call: NodeCall, result: ExamplesRead) -> ExamplesRead:
    """Apply a non-linear op's effect, after `by_jacobian` has found which entries it reads."""
    is_scaled = call.op in _PRODUCTS and len(call.present()) == 1
    if call.op in _LINEAR or is_scaled:
        return as_total(result) if call.op in _PRODUCTS or call.op == "trace" else result
    return non_linear(result, call.op)
