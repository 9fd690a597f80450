"""Random models with random rules, against plain autograd."""

import copy
from contextlib import ExitStack

import pytest
import torch
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import SIDES, Fn, grads, hooked, same

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:None of the inputs"),
]

RULES = {
    "scale": (gw.rules.scale(1.5), lambda g: g * 1.5),
    "clamp": (gw.rules.clamp(-0.3, 0.3), lambda g: g.clamp(-0.3, 0.3)),
    "edit": (lambda g: g.tanh_(), torch.tanh),
}
LAYERS = ["linear", "shared"]
LEAVES = [*LAYERS, "relu", "double", "identity", "reshape", "slice", "tap"]
CONTAINERS = ["chain", "skip", "twice", "nested", "then relu", "checkpoint", "reentrant"]
rules = st.dictionaries(st.sampled_from(SIDES), st.sampled_from(list(RULES)))
programs = st.recursive(
    st.tuples(st.sampled_from(LEAVES), rules, st.just([])),
    lambda inner: st.tuples(
        st.sampled_from(CONTAINERS), rules, st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=8,
)


class Random(nn.Module):
    """Works in place. As the `reference`, it works out of place, with tensor hooks for edges."""

    def __init__(self, program, shared):
        super().__init__()
        self.kind, rules, children = program
        self.reference, self.calls = False, []
        self.parts = nn.ModuleList(Random(child, shared) for child in children)
        if self.kind in LAYERS:
            self.weight = shared if self.kind == "shared" else nn.Parameter(torch.randn(4, 4) / 2)
        sides = SIDES[: 4 if self.kind in LAYERS else 3 if list(self.parameters()) else 2]
        self.rules = {side: rule for side, rule in rules.items() if side in sides}

    def edge(self, side, tensor):
        return hooked(tensor, RULES[self.rules[side]][1]) if side in self.rules else tensor

    def forward(self, box, weights):
        x = box["x"][0] if self.kind == "nested" else box
        if self.reference:
            self.calls.append(call := {})
            x = self.edge("inputs", noted(x, call, "input"))
            weights = {key: self.edge("params", w) for key, w in weights.items()}
            y = noted(self.edge("outputs", self.compute(x, weights)), call, "output")
        else:
            y = self.compute(x, weights)
        return (None, {"y": y}) if self.kind == "nested" else y

    def call(self, x, weights):
        if self.kind == "nested":
            return self({"x": [x]}, weights=weights)[1]["y"]
        return self(x, weights)

    def fields(self, record):
        found = {name: getattr(record, name) for name in ("input", "output")}
        found |= {f"grad_{name}": getattr(record, f"grad_{name}") for name in found}
        if self.kind != "nested":
            return found
        return {k: v["x"][0] if "input" in k else v[1]["y"] for k, v in found.items()}

    def compute(self, x, weights):
        in_place, linear = not self.reference, nn.functional.linear
        if self.kind in LAYERS and in_place:
            return linear(x * 1, self.weight, torch.ones(4))
        if self.kind in LAYERS:
            weight = weights[id(self.weight)]
            share = self.edge("outputs_for_params", linear(x.detach(), weight))
            return linear(x, weight.detach(), torch.ones(4)) + (share - share.detach())
        if self.kind == "relu":
            return x.clamp_(min=0.1) if in_place else x.clamp(min=0.1)
        if self.kind == "double":
            return x.mul_(2) if in_place else x * 2
        if self.kind == "tap":
            return gw.tap(x, torch.sin) if in_place else hooked(x, torch.sin)
        if not self.parts:
            return {"identity": x, "reshape": x.view(-1).view(x.shape), "slice": x[:]}[self.kind]
        if self.kind == "skip":
            y = self.through(x * 1, weights)
            return y.add_(x) if in_place else y + x
        if self.kind == "then relu":
            y = self.through(x, weights)
            return y.clamp_(min=0.1) if in_place else y.clamp(min=0.1)
        if self.kind in ("checkpoint", "reentrant") and in_place:
            options = {"use_reentrant": self.kind == "reentrant"}
            return checkpoint(lambda h: self.through(h * 1, weights), x * 1, **options) * 1
        return self.through(x, weights)

    def through(self, x, weights):
        for part in list(self.parts) * (2 if self.kind == "twice" else 1):
            x = part.call(x, weights)
        return x


def noted(tensor, call, name):
    call[name] = tensor.detach()
    return hooked(tensor, lambda grad: call.setdefault(f"grad_{name}", grad))


IDENTITY = ("identity", {}, [])


@pytest.mark.slow
@given(programs, st.booleans())
@example(("skip", {}, [("chain", {}, [("relu", {}, []), IDENTITY])]), True)
@example(("skip", {}, [("chain", {}, [("relu", {}, []), IDENTITY]), IDENTITY]), True)
def test_random_models_equal_their_out_of_place_twins(program, captured):
    torch.manual_seed(0)
    model = Random(program, nn.Parameter(torch.randn(4, 4) / 2))
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.reference = True
    x, direction = torch.randn(2, 2, 3, 4)
    x.requires_grad_()
    want = twin.call(x * 1, {id(p): p for p in twin.parameters()})
    want.backward(direction)
    want_x, x.grad = x.grad, None

    with ExitStack() as stack:
        for module in gw.select(model, Random).values():
            if module.rules:
                sides = {side: RULES[rule][0] for side, rule in module.rules.items()}
                stack.enter_context(gw.rewrite(module, **sides))
        seen = stack.enter_context(gw.capture(model, Random)) if captured else {}
        try:
            output = model.call(x * 1, {})
        except gw.GradwireError as error:
            if "both in a reentrant checkpoint and elsewhere" in str(error):
                reject()
            raise
    output.backward(direction)
    assert_close((output, x.grad, grads(model)), (want, want_x, grads(twin)))
    for name in seen:
        module = twin.get_submodule(name)
        assert_close([module.fields(record) for record in seen.calls(name)], module.calls)


# Straight-line programs over a pool of tensors, which go on using what was changed in place.

OPS = {
    "fresh": lambda a, b: a * 2 + b,
    "identity": lambda a, b: a,
    "view": lambda a, b: a.view(a.shape),
    "transpose": lambda a, b: a.t(),
    "in place": lambda a, b: a.mul_(2),
    "add into": lambda a, b: a.add_(b * 3),
    "in place on a row": lambda a, b: (a[0].mul_(3), a)[1],
    "in place, returns a view": lambda a, b: a.mul_(2).t(),
    "in place, returns another": lambda a, b: a.mul_(2) + b,
    "two views": lambda a, b: ((y := a + b).t(), y),
    "both": lambda a, b: (a, b),
}
ATTACH = {
    "nothing": lambda m: gw.Handle(),
    "inputs": lambda m: gw.rewrite(m, inputs=same),
    "outputs": lambda m: gw.rewrite(m, outputs=same),
    "nested": lambda m: gw.rewrite(m, "**", inputs=same, outputs=same),
    "capture": gw.capture,
    "hook": lambda m: gw.register_full_backward_hook(m, lambda *_: None),
}
ages = st.integers(0, 3)
lines = st.tuples(st.sampled_from(list(OPS)), st.sampled_from(list(ATTACH)), ages, ages)


def run(program, used, attached):
    x = torch.arange(4.0).view(2, 2).requires_grad_()
    pool = [x * 1]
    for op, attach, *reads in program:
        module = Fn(lambda m, a, b: m.inner(a, b), inner=Fn(OPS[op]))
        with ATTACH[attach if attached else "nothing"](module):
            output = module(*(pool[-1 - age % len(pool)] for age in reads))
        pool += output if isinstance(output, tuple) else [output]
    weights = torch.tensor([[1.0, 2.0], [5.0, 11.0]])
    sum((pool[-1 - age % len(pool)] * weights**n).sum() for n, age in enumerate(used, 1)).backward()
    return [tensor.detach() for tensor in pool], x.grad


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(lines, min_size=1, max_size=5), st.lists(ages, min_size=1, max_size=2))
def test_any_aliasing_under_identity_rules_is_right_or_refused(program, used):
    try:
        found = run(program, used, attached=True)
    except gw.GradwireError as error:
        assert "out of place" in str(error)
        reject()
    assert_close(found, run(program, used, attached=False))
