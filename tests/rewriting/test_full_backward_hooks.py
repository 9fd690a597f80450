"""Each case runs under PyTorch's hooks and under ours, and has to give the same."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.module_io.helpers import Fn, grads, leaf, line

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def with_forward_hooks():
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(lambda m, args: args[0].sin())
    layer.register_forward_hook(lambda m, args, y: setattr(m, "kept", [y]) or y * 3)
    return layer


CASES = {
    "linear": (lambda: nn.Linear(2, 2), lambda m, x, y: m(x)),
    "input without a gradient": (lambda: nn.Linear(2, 2), lambda m, x, y: m(x.detach())),
    "keyword": (lambda: nn.Linear(2, 2), lambda m, x, y: m(input=x)),
    "called twice": (lambda: nn.Linear(2, 2), lambda m, x, y: m(m(x))),
    "a number among the inputs": (
        lambda: Fn(lambda x, y, c: (x * y * c, x + y)),
        lambda m, x, y: sum(m(x, y, 1.0)),
    ),
    "unused output": (lambda: Fn(lambda x, y: (x * 2, y * 3)), lambda m, x, y: m(x, y)[0]),
    "unused input": (lambda: Fn(lambda x, y: x * 2), lambda m, x, y: m(x, y)),
    "one tensor twice": (lambda: Fn(lambda x, y: x * y.sin()), lambda m, x, y: m(x, x)),
    "identity": (nn.Identity, lambda m, x, y: m(x * 2) + x),
    "mixed outputs": (lambda: Fn(lambda x: (None, x * 2, x.long())), lambda m, x, y: m(x)[1]),
    "nested input": (lambda: Fn(lambda x, ys: x * ys[0]), lambda m, x, y: m(x, [y])),
    "lstm": (lambda: nn.LSTM(2, 2), lambda m, x, y: m(x)[0]),
    "embedding": (lambda: nn.Embedding(3, 2), lambda m, x, y: m(torch.tensor([0, 2]))),
    "forward hook": (with_forward_hooks, lambda m, x, y: m(x) + m.kept.pop()),
    "container": (lambda: nn.Sequential(nn.Linear(2, 2), nn.Tanh()), lambda m, x, y: m(x)),
}


def changed(gradients, edit):
    return tuple(None if g is None else edit(g) for g in gradients)


def observe(api, module, call, edits):
    log, handles = [], []
    for prepend, edit in ((False, lambda g: g * 2), (True, lambda g: g + 1)):

        def pre(m, grad_output, edit=edit):
            log.append((m is module, grad_output))
            return changed(grad_output, edit) if edits else None

        def post(m, grad_input, grad_output, edit=edit):
            log.append((m is module, grad_input, grad_output))
            return changed(grad_input, edit) if edits else None

        handles.append(api.register_full_backward_hook(module, post, prepend=prepend))
        handles.append(api.register_full_backward_pre_hook(module, pre, prepend=prepend))
    x, y = (torch.tensor([[1.0, 2.0], [c, 4.0]], requires_grad=True) for c in (3.0, -1.0))
    call(module, x, y).square().sum().backward()
    for handle in handles:
        handle.remove()
    call(module, x, y).sum().backward()
    return log, x.grad, y.grad, grads(module)


@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_gives_pytorchs_values(case, edits):
    make, call = CASES[case]
    module = make()
    want = observe(nn.Module, copy.deepcopy(module), call, edits)
    assert want[0]
    assert_close(observe(gw, module, call, edits), want)


def test_works_on_a_stock_resnet_as_pytorchs_does_out_of_place():
    resnet18 = pytest.importorskip("torchvision.models").resnet18

    def run(api, model):
        log = []
        for module in model.modules():
            if isinstance(module, (nn.ReLU, nn.Conv2d)):
                api.register_full_backward_hook(module, lambda m, *seen: log.append(seen))
        model(x).sum().backward()
        return log

    model, x = resnet18().eval(), torch.randn(1, 3, 32, 32, requires_grad=True)
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.inplace = False
    assert_close(run(gw, model), run(nn.Module, twin))


def test_works_beside_forward_hooks_in_an_in_place_model():
    model, kept, log = nn.Sequential(line(2), nn.ReLU(inplace=True), line(3)), [], []
    for layer in model[:2]:
        layer.register_forward_hook(lambda m, args, y: kept.append(y))
        gw.register_full_backward_hook(layer, lambda m, *seen: log.append(seen))
    model(leaf(1)).backward()
    assert log == [((3,), (3,)), ((6,), (3,))]
    assert [len(layer._forward_hooks) for layer in model] == [1, 1, 0]


def test_outputs_in_a_dict_are_seen():
    module, log = Fn(lambda x: {"y": x * 2}), []
    gw.register_full_backward_hook(module, lambda m, *seen: log.append(seen))
    module(leaf(1))["y"].backward()
    assert log == [((2,), (1,))]


@pytest.mark.parametrize(
    "hook",
    [
        lambda m, grad_input, grad_output: (grad_input, grad_output),
        lambda m, grad_input, grad_output: grad_input[0],
        lambda m, grad_input, grad_output: grad_input * 2,
        lambda m, grad_input, grad_output: (torch.ones(3),),
    ],
)
def test_a_wrong_return_says_what_to_return(hook):
    layer = line(1)
    gw.register_full_backward_hook(layer, hook)
    with pytest.raises(gw.RuleError, match=r"Linear.*Return None, or a new grad_input.*tuple of 1"):
        layer(leaf(1)).backward()
