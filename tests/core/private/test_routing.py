"""What routing assumes of PyTorch's dispatch, autograd engine and Dynamo."""

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradwire.core.private import attributes, detours, dispatch, modules, reentrant
from gradwire.core.private.compiler import constant
from gradwire.ops import name_of

seen = []


@constant
def _note(name):
    seen.append(name)


class Listening(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch.compiler.is_dynamo_compiling() == self.traced:
            _note(name_of(func))
        return func(*args, **(kwargs or {}))

    def __init__(self, traced=False):
        self.traced = traced
        seen.clear()


def test_registered_name():
    assert dispatch.registered_name(torch.ops.aten.add.Tensor) == "aten::add"
    assert dispatch.registered_name(torch.add) is None


def test_an_opened_function_shows_its_ops():
    x, opened = torch.randn(2, 3), dispatch.opened(F.normalize)
    with Listening():
        F.normalize(x)
        assert seen == ["normalize"]
        out = opened(x)
    assert "norm" in seen and torch.equal(out, F.normalize(x))
    assert "_check_key_padding_mask" in F.multi_head_attention_forward.__code__.co_names


def test_off_the_stack():
    with Listening() as mode:
        with dispatch.off_the_stack(mode):
            x = torch.ones(1).sin()
        x.cos()
    assert seen == ["cos"]


def test_running_function():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen[:] = [dispatch.running_function()]
            return x.clone()

    Custom.apply(torch.ones(1, requires_grad=True))
    assert seen == ["Custom"]
    with torch.no_grad():
        assert dispatch.running_function() is None


def test_fsdps_pass_through_has_its_names():
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group

    caller = group.FSDPParamGroup._register_post_backward_hook
    assert dispatch.PASS_THROUGH in caller.__code__.co_names


def test_transforms_bases_and_versions():
    x = torch.zeros(2)
    assert not dispatch.transforms_active()
    assert torch.func.vmap(lambda t: t + dispatch.transforms_active())(x).all()
    x[0].add_(1)
    assert dispatch.base_of(x[0]) is x and dispatch.version_of(x) == 1


def test_own_buffers_is_live():
    norm = torch.nn.BatchNorm1d(1)
    buffers = modules.own_buffers(norm)
    assert norm.double().running_mean is buffers["running_mean"]


def test_node_numbers():
    x, start = torch.ones(1, requires_grad=True), dispatch.next_node_number()
    assert dispatch.node_number(x.sin().grad_fn) == start == dispatch.next_node_number() - 1


def test_the_order_of_nodes_hooks_and_callbacks():
    x, order = torch.ones(1, requires_grad=True), []
    early, late = x.sin(), x.cos()
    early.grad_fn.register_hook(lambda *_: order.append("early"))
    late.grad_fn.register_hook(lambda *_: order.append("late"))
    late.register_hook(lambda _: dispatch.after_backward(lambda: order.append("end")))
    x.register_hook(lambda _: order.append("theirs"))
    dispatch.hook_first(x, lambda _: order.append("ours"))
    dispatch.run_early(early.grad_fn)
    (early + late).backward()
    assert order == ["early", "late", "ours", "theirs", "end"]


def test_recording_inside_an_operator():
    @torch.library.custom_op("gradwire_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with dispatch.recording():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    assert slope(torch.tensor([3.0])).item() == 6


def test_surrounding_a_reentrant_checkpoint():
    x = torch.ones(1, requires_grad=True)
    before = vars(CheckpointFunction).keys() & {"apply"}  # another test's router may be attached
    undo = reentrant.surround(lambda apply, function, args: apply(function, (args[0] * 2,)))
    try:
        checkpoint(torch.square, x, use_reentrant=True).backward()
    finally:
        undo()
    assert x.grad.item() == 8 and vars(CheckpointFunction).keys() & {"apply"} == before
    assert checkpoint(torch.square, x, use_reentrant=True).item() == 1


def _assign(x):
    x[0] = 1
    return x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (_assign, "setitem_"),
        (lambda x: torch.stack([*x]), "unbind"),
        (lambda x: abs(x), "abs"),
        (lambda x: x.T, "permute"),
        (lambda x: x.mT, "transpose"),
        (lambda x: x.data, "detach"),
        (lambda x: F.pad(x, (1, 1)), "pad"),
    ],
)
def test_dynamo_shows_a_mode_every_op(function, name):
    torch.compiler.reset()
    detours.show_every_op(Listening)
    x = torch.randn(2, 2)
    expected, given = function(x.clone()), x.clone()
    with Listening(traced=True):
        found = torch.compile(function, fullgraph=True, backend="eager")(given)
    assert name in seen and torch.equal(found, expected)


def test_attributes_of_traced_tensors():
    def function(x):
        whole, other = x + 1, x + 2
        first, second = whole.chunk(2)
        for tensor in (first, second, other):
            attributes.allow(tensor)
            tensor.label = 1
        attributes.set_on_aliases(first, "label", 2)
        return x * 0 + 1000 * whole.label + 100 * first.label + 10 * second.label + other.label

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(2))[0] == 2121
