import pytest
import torch
from torch.testing import assert_close

import gradwire as gw
from gradwire import rules

NAN, INF = float("nan"), float("inf")


def through(rule, grad, dtype=torch.float32):
    grad = torch.tensor(grad, dtype=dtype)
    x = torch.zeros_like(grad, requires_grad=True)
    gw.tap(x, rule).backward(grad)
    return x.grad


@pytest.mark.parametrize(
    "rule, grad, want",
    [
        (rules.scale(2), [1, -3], [2, -6]),
        (rules.scale(torch.tensor([[2.0], [0.5]])), [[1, 2], [4, 6]], [[2, 4], [2, 3]]),
        (rules.reverse(), [1, -3], [-1, 3]),
        (rules.reverse(0.5), [1, -3], [-0.5, 1.5]),
        (rules.block(), [NAN, 3], [0, 0]),
        (rules.block, [1, 3], [0, 0]),
        (rules.clamp(-1, 2), [-3, 0.5, 3], [-1, 0.5, 2]),
        (rules.clamp(min=0), [-3, 3], [0, 3]),
        (rules.clip_norm(1), [3, 4], [0.6, 0.8]),
        (rules.clip_norm(9), [3, 4], [3, 4]),
        (rules.clip_norm(1), [0, 0], [0, 0]),
        (rules.clip_norm(1), [], []),
        (rules.clip_norm(2, INF), [3, -4], [1.5, -2]),
        (rules.clip_norm(1, dim=1), [[3, 4], [0.3, 0.4]], [[0.6, 0.8], [0.3, 0.4]]),
        (rules.mask(torch.tensor([True, False])), [[1, NAN], [2, INF]], [[1, 0], [2, 0]]),
        (rules.mask([0, 1]), [NAN, 2], [0, 2]),
        (rules.nan_to_num(), [NAN, 1], [0, 1]),
        (rules.nan_to_num(1, 2, -3), [NAN, INF, -INF], [1, 2, -3]),
        ([rules.scale(10), rules.clamp(max=15)], [1, 2], [10, 15]),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)),
)
def test_closed_forms(rule, grad, want):
    assert_close(through(rule, grad), torch.tensor(want, dtype=torch.float32))


def test_noise_comes_from_its_generator_or_the_global_one():
    want = 1 + 0.5 * torch.randn(3, generator=torch.Generator().manual_seed(4))
    assert_close(through(rules.noise(0.5, torch.Generator().manual_seed(4)), [1, 1, 1]), want)
    torch.manual_seed(4)
    assert_close(through(rules.noise(0.5), [1, 1, 1]), want)


def test_clip_norm_does_not_overflow_in_half_precision():
    clipped = rules.clip_norm(5)(torch.tensor([48000.0, 64000.0]).half())
    assert clipped.tolist() == [3, 4]


def test_the_gradients_dtype_is_kept():
    assert through(rules.scale(torch.ones(1)), [1], torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "make, says",
    [
        (lambda: rules.scale("2"), "number or a tensor"),
        (lambda: rules.reverse(None), "number or a tensor"),
        (lambda: rules.scale(NAN), "number or a tensor"),
        (lambda: rules.scale(float("inf")), "finite"),
        (lambda: rules.scale(torch.ones(4).cpu().numpy()), "number or a tensor"),
        (lambda: rules.clip_norm(1, NAN), "norm_type"),
        (lambda: rules.clip_norm(1, dim="0"), "dim"),
        (lambda: rules.noise(1, 0), "generator"),
        (lambda: rules.nan_to_num("0"), "nan"),
        (rules.clamp, "needs a bound"),
        (lambda: rules.clamp(1, -1), "Swap"),
        (lambda: rules.clip_norm(0), "max_norm > 0"),
        (lambda: rules.mask(torch.tensor([0.5])), "scale"),
        (lambda: rules.mask("all"), "bool tensor"),
        (lambda: rules.noise(-1), "std >= 0"),
        (lambda: rules.noise(torch.ones(2)), "one number"),
        (lambda: rules.clip_norm(torch.ones(2)), "one number"),
    ],
)
def test_bad_settings_are_refused_at_once(make, says):
    with pytest.raises(gw.RuleError, match=says):
        make()
