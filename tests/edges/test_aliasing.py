"""The model cannot tell that its edges are ruled."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.edges.helpers import Fn, grads, hooked, leaf, same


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


# A random program is a tree. `Random(program, rules)` is it written out of place, with tensor
# hooks on copies for edges; `Random(program)` works in place, and gets the rules from gradwire.

RULES = {
    "scale": (gw.rules.scale(1.5), lambda g: g * 1.5),
    "clamp": (gw.rules.clamp(-0.3, 0.3), lambda g: g.clamp(-0.3, 0.3)),
    "edit": (lambda g: g.tanh_(), torch.tanh),
}
LEAVES = ["linear", "shared", "relu", "double", "identity", "reshape", "slice"]
rules = st.dictionaries(
    st.sampled_from(["inputs", "outputs", "params"]), st.sampled_from(list(RULES))
)
programs = st.recursive(
    st.tuples(st.sampled_from(LEAVES), rules, st.just([])),
    lambda inner: st.tuples(
        st.sampled_from(["chain", "skip", "twice", "nested", "then relu"]),
        rules,
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=8,
)


class Random(nn.Module):
    def __init__(self, program, shared, reference):
        super().__init__()
        self.kind, self.rules, children = program
        self.reference = reference
        self.parts = nn.ModuleList(Random(child, shared, reference) for child in children)
        if self.kind in ("linear", "shared"):
            self.weight = shared if self.kind == "shared" else nn.Parameter(torch.randn(4, 4) / 2)
        if not list(self.parameters()):
            self.rules = {side: rule for side, rule in self.rules.items() if side != "params"}

    def edge(self, side, tensor):
        active = self.reference and side in self.rules
        return hooked(tensor, RULES[self.rules[side]][1]) if active else tensor

    def forward(self, box, weights):
        x = self.edge("inputs", box["x"][0] if self.kind == "nested" else box)
        if self.reference:
            weights = {key: self.edge("params", w) for key, w in weights.items()}
        y = self.edge("outputs", self.compute(x, weights))
        return (None, {"y": y}) if self.kind == "nested" else y

    def call(self, x, weights):
        if self.kind == "nested":
            return self({"x": [x]}, weights=weights)[1]["y"]
        return self(x, weights)

    def compute(self, x, weights):
        in_place = not self.reference
        if self.kind in ("linear", "shared"):
            weight = weights[id(self.weight)] if self.reference else self.weight
            return nn.functional.linear(x * 1, weight, torch.ones(4))
        if self.kind == "relu":
            return x.clamp_(min=0.1) if in_place else x.clamp(min=0.1)
        if self.kind == "double":
            return x.mul_(2) if in_place else x * 2
        if not self.parts:
            return {"identity": x, "reshape": x.view(-1).view(x.shape), "slice": x[:]}[self.kind]
        y = x * 1 if self.kind == "skip" else x
        for part in list(self.parts) * (2 if self.kind == "twice" else 1):
            y = part.call(y, weights)
        if self.kind == "skip":
            return y.add_(x) if in_place else y + x
        if self.kind == "then relu":
            return y.clamp_(min=0.1) if in_place else y.clamp(min=0.1)
        return y


@settings(max_examples=3 * settings().max_examples)
@given(programs, st.booleans())
def test_random_models_equal_their_out_of_place_twins(program, captured):
    torch.manual_seed(0)
    model = Random(program, nn.Parameter(torch.randn(4, 4) / 2), reference=False).double()
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.reference = True
    x, direction = torch.randn(2, 2, 3, 4, dtype=torch.float64)
    x.requires_grad_()
    torch.set_default_dtype(torch.float64)
    try:
        want = twin.call(x * 1, {id(p): p for p in twin.parameters()})
        want.backward(direction)
        want_x, x.grad = x.grad, None
        for module in model.modules():
            if getattr(module, "rules", None):
                gw.rewrite(module, **{side: RULES[r][0] for side, r in module.rules.items()})
        if captured:
            gw.capture(model, Random)
        output = model.call(x * 1, {})
        output.backward(direction)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(output, want)
    assert_close((x.grad, grads(model)), (want_x, grads(twin)))
