"""The model cannot tell that its edges are ruled."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.module_io.helpers import Fn, leaf, line, same


def ignores_the_result(f, h):
    f(h)
    return h * h


def changes_the_result(f, h):
    y = f(h)
    y.mul_(3)
    return y.sum() + h.square().sum()


def changes_a_view_of_the_result(f, h):
    y = f(h)
    y[..., :1].mul_(3)
    return y.square().sum() + h.square().sum()


def passes_a_view(f, h):
    earlier = h[:, 1]
    return f(h[0]).sum() + h.square().sum() + earlier.sin().sum()


def chains(f, h):
    return f(f(h)).relu_().square().sum() + h.sum()


def asks_for_its_gradient(f, h):
    (slope,) = torch.autograd.grad(f(h * 1).square().sum(), h, create_graph=True)
    return slope * h


MODULES = {
    "identity": lambda x: x,
    "view": lambda x: x.view(-1),
    "slice": lambda x: x[..., :2],
    "in place": lambda x: x.mul_(2),
    "in place, returns a view": lambda x: x.mul_(2).view(-1),
    "in place, returns another": lambda x: x.add_(1) * 2,
    "in place on a part": lambda x: x[..., :1].mul_(2),
    "fresh view": lambda x: (x * 2).view(-1),
}
USES = [
    ignores_the_result,
    changes_the_result,
    changes_a_view_of_the_result,
    passes_a_view,
    chains,
    asks_for_its_gradient,
]
ATTACH = {
    "inputs": lambda m: [gw.rewrite(m, inputs=same)],
    "outputs": lambda m: [gw.rewrite(m, outputs=same)],
    "hook": lambda m: [gw.register_full_backward_hook(m, lambda *_: None)],
    "capture": lambda m: [gw.capture(m)],
    "all, nested": lambda m: [
        gw.rewrite(m, "**", inputs=same, outputs=same),
        gw.capture(m, "**"),
        gw.register_full_backward_hook(m, lambda *_: None),
    ],
}


@pytest.mark.parametrize("attach", ATTACH)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("module", MODULES)
def test_aliasing_is_followed(module, use, attach):
    model, x = nn.Sequential(Fn(MODULES[module])), torch.randn(2, 3, requires_grad=True)
    plain = use(model, x * 1)
    (want,) = torch.autograd.grad(plain.sum(), x)
    ATTACH[attach](model)
    output = use(model, x * 1)
    output.sum().backward()
    assert torch.equal(output, plain)
    assert_close(x.grad, want)


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("module", ["identity", "view", "slice", "in place"])
def test_a_later_in_place_op_does_not_bypass_the_rule(module, side, retain):
    model, x = Fn(MODULES[module]), torch.randn(2, 3, requires_grad=True)
    (want,) = torch.autograd.grad(model(x * 1).sigmoid().sum(), x)
    with gw.rewrite(model, **{side: gw.rules.scale(3)}):
        model(x * 1).sigmoid_().sum().backward(retain_graph=retain)
    assert_close(x.grad, 3 * want)


def test_an_in_place_module_returns_the_callers_tensor_with_the_rule_on_it():
    relu, x = nn.ReLU(inplace=True), leaf(1, -1)
    with gw.rewrite(relu, inputs=gw.rules.scale(2), outputs=gw.rules.scale(3)):
        h = x * 1
        assert relu(h) is h
    h.sum().backward()
    assert x.grad.tolist() == [6, 0]


def test_an_input_that_is_returned_keeps_its_own_gradient():
    model, h = nn.Flatten(0), leaf(1, 2)[None] * 1
    h.retain_grad()
    with gw.rewrite(model, inputs=gw.rules.scale(2), outputs=gw.rules.scale(3)):
        (model(h).sum() + h.sum()).backward()
    assert h.grad.tolist() == [[7, 7]]


def changes_the_input(f, h):
    y = f(h)
    h.mul_(2)
    return y + h


def changes_the_input_view(f, h):
    view = h.view(-1)
    y = f(view)
    view.mul_(2)
    return y + view


def also_used_the_input(f, h):
    skip = h * 2
    return f(h).relu_() + skip


def fans_out(f, h):
    first, second = f(h), f(h)
    return first.relu_() + second


@pytest.mark.parametrize(
    "use", [changes_the_input, changes_the_input_view, also_used_the_input, fans_out]
)
def test_a_gradient_that_cannot_be_shared_out_is_refused(use):
    model = nn.Identity()
    with gw.rewrite(model, outputs=gw.rules.scale(2)):
        loss = use(model, leaf(1, -1) * 1).sum()
    with pytest.raises(gw.GradwireError, match=r"Identity.*shares memory.*out of place"):
        loss.backward()


def test_overlapping_inputs_that_change_in_place_are_refused():
    model, h = Fn(lambda a, b: a.mul_(2) + b), leaf(1, 2) * 1
    with gw.rewrite(model, inputs=same), pytest.raises(gw.GradwireError, match="Pass a clone"):
        model(h, h[:1])


def test_a_kept_input_that_changes_later_is_refused():
    def keep(m, x):
        m.kept = x
        return x + 1

    model, h = Fn(keep, kept=None), leaf(1, 2) * 1
    with gw.rewrite(model, inputs=same):
        model(h)
    h.mul_(2)
    with pytest.raises(gw.GradwireError, match="kept one of its inputs"):
        model.kept.sum().backward()


def test_a_kept_output_follows_a_later_change():
    def keep(m, x):
        m.kept = x * 2
        return m.kept

    model, x = Fn(keep, kept=None), leaf(1)
    with gw.rewrite(model, outputs=same):
        model(x).mul_(5)
    model.kept.backward()
    assert x.grad == 10


def test_containers_that_the_module_edits_stay_the_callers():
    def extend(features, cache):
        features.append(features[0] * 2)
        cache["last"] = features[0]
        return features

    model, x = Fn(extend), leaf(1)
    features, cache = [x], {}
    with gw.rewrite(model, inputs=gw.rules.scale(3)):
        assert model(features, cache=cache) is features
    assert len(features) == 2 and cache["last"] is x
    features[1].backward()
    assert x.grad == 6


def test_containers_are_restored_when_the_module_raises():
    model, x = Fn(lambda features: 1 / 0), leaf(1)
    features = [x]
    with gw.rewrite(model, inputs=same), pytest.raises(ZeroDivisionError):
        model(features)
    assert features[0] is x


def test_one_tensor_returned_twice_stays_one():
    model = Fn(lambda x: [x * 2] * 2)
    with gw.rewrite(model, outputs=same):
        first, second = model(leaf(1))
    assert first is second


def test_attributes_and_parameter_checks_survive_an_edge():
    def forward(m, x):
        return x * x.gain * m.w * m.w.gain if isinstance(m.w, nn.Parameter) else x

    model, x = Fn(forward, w=nn.Parameter(torch.ones(1))), leaf(1)
    x.gain, model.w.gain = 2, 3
    with gw.rewrite(model, inputs=same, params=gw.rules.scale(5)):
        model(x).backward()
    assert (x.grad, model.w.grad) == (6, 30)


def test_a_tensor_subclass_keeps_its_type_and_takes_in_place_ops():
    class Image(torch.Tensor):
        pass

    model, x = nn.Sequential(line(2), nn.Identity(), nn.ReLU(inplace=True)), leaf(1)
    with gw.rewrite(model, "*", inputs=gw.rules.scale(3), outputs=same):
        output = model(x.as_subclass(Image))
    output.backward()
    assert type(output) is Image and x.grad == 54


@pytest.mark.parametrize("op", [lambda x: x.unsqueeze_(0), lambda x: x.t_()])
def test_an_in_place_change_of_shape_reaches_the_caller(op):
    model, x = Fn(lambda h: op(h) * 1), torch.randn(2, 2, requires_grad=True)
    direction, h = op(torch.randn(2, 2)), x * 1
    (want,) = torch.autograd.grad(op(x * 1), x, direction)
    with gw.rewrite(model, inputs=gw.rules.scale(3)):
        model(h)
    h.backward(direction)
    assert_close((h, x.grad), (op(x.detach().clone()), 3 * want))


def test_a_watcher_lets_a_module_write_to_overlapping_inputs():
    model, x = nn.Sequential(Fn(lambda a, b: a.mul_(2) + b)), leaf(1, 2)
    with gw.watch(model):
        h = x * 1
        (model[0](h, h[:1]) + h).sum().backward()
    assert x.grad.tolist() == [8, 4]
