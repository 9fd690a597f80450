import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradwire.torch_compat.function_modes import (
    no_torch_dispatch,
    no_torch_function,
    off_the_stack,
    operator_name,
    without_override_check,
)


def test_no_torch_function_hides_ops_from_modes():
    with torch.device("meta"), no_torch_function():
        assert torch.ones(1).device.type == "cpu"


def test_operator_name():
    assert operator_name(torch.ops.aten.add.Tensor) == "aten::add"
    assert operator_name(torch.add) is None


class Listening(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_a_function_without_its_override_check_shows_its_ops():
    x, opened = torch.randn(2, 3), without_override_check(F.normalize)
    with Listening() as mode:
        F.normalize(x)
        assert mode.seen == ["normalize"]
        out = opened(x)
    assert "norm" in mode.seen and torch.equal(out, F.normalize(x))
    assert "_check_key_padding_mask" in F.multi_head_attention_forward.__code__.co_names


def test_off_the_stack():
    with Listening() as mode:
        with off_the_stack(mode), off_the_stack(mode):
            x = torch.ones(1).sin()
        with off_the_stack(Listening()):
            x.cos()
    assert mode.seen == ["cos"]


@pytest.mark.cpu
def test_a_dispatch_mode_sees_nothing_under_no_torch_dispatch():
    seen, x = [], torch.ones(2)

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Log():
        with no_torch_dispatch():
            assert x.sum().item() == 2
        x.neg()
    assert seen == [torch.ops.aten.neg.default]
