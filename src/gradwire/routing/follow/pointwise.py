"""Ops that compute each entry from the same entry of their operands."""

from typing import Any

from gradwire.ops import Call
from gradwire.routing.follow.links import Each, Link, Rule, aligned
from gradwire.routing.follow.rows import RowsOf, tensors_in

_SPECIAL = """
    digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln i0 i0e i1 i1e
    log1p log_ndtr logit ndtr ndtri polygamma psi round sinc xlog1py xlogy zeta
"""
_BROADCASTING = """
    abs absolute acos acosh add addcdiv addcmul alpha_dropout and angle arccos arccosh arcsin
    arcsinh arctan arctan2 arctanh asin asinh atan atan2 atanh bernoulli bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min clip complex conj conj_physical copysign cos cosh deg2rad digamma div divide
    dropout dropout1d dropout2d dropout3d elu eq erf erfc erfinv exp exp2 expm1
    fake_quantize_per_tensor_affine feature_alpha_dropout feature_dropout fill fix float_power floor
    floor_divide floordiv fmax fmin fmod frac ge gelu greater greater_equal gt hardshrink
    hardsigmoid hardswish hardtanh heaviside hypot i0 imag invert isclose isfinite isinf isnan
    isneginf isposinf ldexp le leaky_relu lerp less less_equal lgamma log log10 log1p log2
    log_sigmoid logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lshift lt
    masked_fill maximum minimum mish mod mul multiply nan_to_num native_dropout ne neg negative
    nextafter normal not_equal or poisson polar pos positive pow rad2deg real reciprocal relu relu6
    remainder resolve_conj resolve_neg round rrelu rshift rsqrt rsub selu sgn sigmoid sign signbit
    silu sin sinc sinh softplus softshrink softsign sqrt square sub subtract tan tanh tanhshrink
    threshold _threshold tril triu true_divide truediv trunc where xlogy xor
"""
BROADCASTING = frozenset([*_BROADCASTING.split(), *(f"special_{n}" for n in _SPECIAL.split())])

_ARITHMETIC = """
    add clone contiguous div dropout elu exp gelu hardswish leaky_relu mul neg pow relu relu6 rsqrt
    sigmoid silu softplus sqrt square sub tanh
"""
ARITHMETIC = frozenset(_ARITHMETIC.split())
"""Common ops that take a real tensor and numbers to a real tensor of the same shape."""

_RANDOM = """
    alpha_dropout bernoulli exponential feature_alpha_dropout gru lstm multinomial native_dropout
    normal poisson random rnn_relu rnn_tanh rrelu scaled_dot_product_attention uniform
"""
RANDOM = frozenset(_RANDOM.split())
"""Ops with a rule, here or elsewhere, that may draw random numbers; plain dropout aside."""

DETACHING = frozenset(["data", "detach", "tensor"])

# The values come from the first argument; any other tensor lends a dtype, device or table.
_COPYING = """
    alias as_subclass as_tensor asarray bfloat16 bool bucketize byte cdouble cfloat char clone
    contiguous cpu cuda double float half int isin long pin_memory short to type type_as xpu
"""
COPYING = frozenset([*_COPYING.split(), *DETACHING])

# The result does not depend on the operands' values.
_BLANK = """
    empty_like full_like new new_empty new_empty_strided new_full new_ones new_zeros ones_like
    rand_like randint_like randn_like zeros_like
"""
BLANK = frozenset(_BLANK.split())


def broadcasting(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    """Link every operand by broadcasting. Works without `out`."""
    operands = tensors_in(call.args, call.kwargs)
    ndim = max(t.ndim for t in operands) if out is None else out.ndim
    return [aligned(t, ndim) if t.ndim <= ndim else (t, None) for t in operands]


def _first(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return [aligned(tensors_in(call.args, call.kwargs)[0], out.ndim)]


def _copy(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return [aligned(t, out.ndim) for t in tensors_in(call.args, call.kwargs)[1:]]


def _each(call: Call, out: Any, rows_of: RowsOf) -> Each:
    return Each(lambda i: [aligned(tensors_in(call.args, call.kwargs)[i], out.ndim)])


def _overwritten(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return []


STRETCHING = frozenset(["expand", "expand_as", "broadcast_to"])
RULES: dict[str, Rule] = {
    **dict.fromkeys(BROADCASTING, broadcasting),
    **dict.fromkeys([*COPYING, *STRETCHING], _first),
    **dict.fromkeys(["zero", "uniform", "random", "exponential"], _overwritten),
    "copy": _copy,
    "new_tensor": _copy,
    "broadcast_tensors": _each,
}
