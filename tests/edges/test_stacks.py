"""Rules and captures under mixed precision, checkpointing and `torch.compile`."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.edges.helpers import Fn, grads, hooked, leaf, line, same
from tests.edges.test_split import LAYERS, by_two_backwards, inactive_only

SIDES = ["inputs", "outputs", "params", "outputs_for_params"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(3, 4), nn.Linear(4, 2), reentrant
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.ReLU(inplace=True))

    def forward(self, x):
        h = self.first(x)
        if self.reentrant is None:
            return self.last(h + self.block(h))
        return self.last(h + checkpoint(self.block, h, use_reentrant=self.reentrant))

    def by_hand(self, x, side, rule):
        """The same, with `rule` on one side of `block.0`."""

        def on(name, tensor):
            return hooked(tensor, rule) if side == name else tensor

        h, layer, linear = self.first(x), self.block[0], nn.functional.linear
        w, b = on("params", layer.weight), on("params", layer.bias)
        for_params = on("outputs_for_params", linear(h.detach(), w, b))
        y = linear(on("inputs", h), w.detach(), b.detach()) + (for_params - for_params.detach())
        return self.last(h + on("outputs", y).relu())


def clamped(limit):
    return lambda grad: grad.clamp(-limit, limit)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("overflow", [False, True])
def test_with_a_scaler_rules_see_true_gradients_and_overflow_skips_the_step_s1(side, overflow):
    model, log = nn.Sequential(line(1), line(1)), []
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=1)
    rule = [lambda g: log.append(g.item()) or g, gw.rules.clamp(-0.25, 0.25)]
    gw.rewrite(model, "1", scaler=scaler, **{side: rule})
    with gw.capture(model, "1", scaler=scaler) as seen, torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(1)).float() * (4 if overflow else 0.5)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    ruled = model[0 if side == "inputs" else 1].weight
    if overflow:
        assert (ruled, scaler.get_scale()) == (1, 2**15)
    else:
        assert (ruled, set(log), seen["1"].grad_output) == (0.75, {0.5}, 0.5)


def test_a_blocked_overflow_still_reaches_the_scaler():
    scaler, x = torch.amp.GradScaler("cpu"), leaf(1)
    scaler.scale(gw.tap(x, gw.rules.block(), scaler=scaler).half().float() * 4).backward()
    assert x.grad.isinf()


def test_a_rule_that_depends_on_scale_says_so_in_float16():
    layer = line(1)
    with torch.autocast("cpu", torch.float16):
        with gw.rewrite(layer, params=gw.rules.clip_norm(1)):  # noqa: SIM117
            with pytest.warns(gw.GradwireWarning, match="clip_norm.*scaler="):
                layer(leaf(1))
        off = torch.amp.GradScaler("cpu", enabled=False)
        with gw.rewrite(layer, outputs=gw.rules.clamp(max=0.5), scaler=off):
            gw.tap(layer(leaf(1)), gw.rules.reverse(-1)).backward()
    assert layer.weight.grad == 0.5


@pytest.mark.parametrize("side", SIDES)
def test_bfloat16_autocast(side):
    model, xs = Net(), torch.randn(2, 5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model.by_hand(x, side, clamped(0.05)).float().sum() for x in xs)
    loss.backward()
    want = grads(model)
    rule = gw.rules.clamp(-0.05, 0.05)
    with gw.rewrite(model, "block.0", **{side: rule}), torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(x).float().sum() for x in xs)
    loss.backward()
    assert_close(grads(model), want, rtol=1.6e-2, atol=1e-3)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_pending_checkpointed_forwards_keep_their_rules_after_removal_e11(reentrant, side):
    model, xs, limits, asked = Net(reentrant), torch.randn(3, 5, 3), [0.02, 0.1], []
    rules = [*map(clamped, limits), same]
    sum(model.by_hand(x, side, r).sum() for x, r in zip(xs, rules, strict=True)).backward()
    want = grads(model)

    @gw.at_forward
    def scheduled(site):
        asked.append(limit)
        return gw.rules.clamp(-limit, limit)

    losses = []
    with gw.rewrite(model, "block.0", **{side: scheduled}):
        for x, limit in zip(xs, limits, strict=False):  # noqa: B007
            losses.append(model(x).sum())
    losses.append(model(xs[2]).sum())
    with pytest.warns(gw.GradwireWarning, match="before the forward"):  # noqa: SIM117
        with gw.rewrite(model, "block.0", **{side: gw.rules.block()}):
            sum(losses).backward()
    assert_close(grads(model), want)
    assert asked == sorted(limits * (2 if side == "params" else 1))
    assert "forward" not in vars(model.block[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_params_rule_on_a_container_reaches_into_its_checkpoints(reentrant):
    model, x = Net(reentrant), torch.randn(5, 3)
    model(x).sum().backward()
    want = {name: grad.clamp(-0.1, 0.1) for name, grad in grads(model).items()}
    with gw.rewrite(model, params=gw.rules.clamp(-0.1, 0.1)):
        loss = model(x).sum()
    loss.backward()
    assert_close(grads(model), want)


def test_a_parameter_in_two_reentrant_checkpoints_of_one_call_is_refused():
    model = Fn(lambda m, x: m.a(checkpoint(m.a, x, use_reentrant=True)), a=line(2))
    with gw.rewrite(model, params=same), pytest.raises(gw.GradwireError, match="use_reentrant=F"):
        model(leaf(1))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_checkpoints_and_an_argument_passed_twice(outer, inner):
    add, x, factors = Fn(torch.add), leaf(1), iter([1.5, 10])
    rule = gw.at_forward(lambda site: gw.rules.clamp(max=next(factors)))
    with gw.rewrite(add, inputs=rule), gw.capture(add) as seen:
        y = checkpoint(
            lambda a: checkpoint(add, a, a, use_reentrant=inner).exp().log(), x, use_reentrant=outer
        )
    y.backward()
    assert (x.grad, seen[""].grad_input, next(factors)) == (1.5, 1.5, 10)


def block_edges(model, x):
    h = model.first(x)
    given = h.clone()
    y = model.block[0](given)
    return given, y, *torch.autograd.grad(model.last(h + y.relu()).square().sum(), [given, y])


def fields(record):
    return record.input, record.output, record.grad_input, record.grad_output


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_captures_of_pending_forwards(reentrant, compiled):
    model, xs = Net(reentrant), torch.randn(3, 5, 3)
    want = [block_edges(model, x) for x in xs]
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(model, backend=counter, fullgraph=True) if compiled else model
    with gw.capture(run, "block.0") as seen:
        losses = [run(x).square().sum() for x in xs]
    losses[1].backward()
    (losses[0] + losses[2]).backward()
    assert_close([fields(record) for record in seen.calls("block.0")], want)
    assert counter.frame_count == compiled


def test_transformers_checkpointing_switch():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=9, use_cache=False)
    model, ids = GPT2LMHeadModel(config), torch.randint(9, (2, 4))

    def step():
        torch.manual_seed(1)
        model(ids).logits.square().sum().backward()
        return grads(model)

    want = {name: g * (3 if "mlp" in name else 1) for name, g in step().items()}
    model.gradient_checkpointing_enable()
    gw.rewrite(model, "**.mlp.c_*", outputs_for_params=gw.rules.scale(2))
    gw.rewrite(model, "**.mlp", params=gw.rules.scale(1.5))
    assert_close(step(), want)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("reentrant", [None, False])
def test_compiles_once_however_the_mask_changes_s2(side, reentrant):
    model, x, keep = Net(reentrant), torch.randn(5, 3), torch.zeros(4, dtype=torch.bool)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)

    def check(rule):
        twin.by_hand(x, side, rule).sum().backward()
        compiled(x).sum().backward()
        assert_close(grads(model), grads(twin))

    check(same)
    with gw.rewrite(compiled, "block.0", **{side: [gw.rules.mask(keep), torch.tanh]}):
        for unit in range(3):
            keep[unit] = True
            check(lambda grad: (grad * keep).tanh())
        assert counter.frame_count == 2
    check(same)


def test_inductor_with_everything_attached_first():
    model, x = Net(), torch.randn(5, 3)
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", init_scale=8)
    twin.by_hand(x, "outputs_for_params", clamped(0.05)).square().sum().backward()
    gw.rewrite(model, "**", inputs=same, outputs=same, params=same)
    gw.rewrite(model, "block.0", outputs_for_params=gw.rules.clamp(-0.05, 0.05), scaler=scaler)
    seen = gw.capture(model, "block.0", scaler=scaler)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(2):
        seen.clear()
        scaler.scale(compiled(x).square().sum()).backward()
        found = {name: grad / 8 for name, grad in grads(model).items()}
        assert_close(found, {name: p.grad for name, p in twin.named_parameters()})
        assert_close(fields(seen["block.0"]), block_edges(twin, x))
    with torch.no_grad():
        compiled(x)
    assert counter.frame_count == 2 and len(seen.calls("block.0")) == 2


@pytest.mark.parametrize("kind", ["conv", "layer norm", "batch norm", "Conv1D", "own"])
def test_compiled_outputs_for_params(kind):
    layer, args = LAYERS[kind][0](), LAYERS[kind][1]()
    twin = copy.deepcopy(layer)
    want = by_two_backwards(twin, args)
    with gw.rewrite(layer, outputs_for_params=inactive_only):
        torch.compile(layer, backend="aot_eager", fullgraph=True)(*args).sin().sum().backward()
    assert_close((args[0].grad, list(grads(layer).values())), want[1:])
    assert_close(layer.state_dict(), twin.state_dict())


def test_compiled_outputs_for_params_refuses_a_random_layer():
    layer = Fn(lambda m, x: torch.rand_like(x) * m.w, w=nn.Parameter(torch.ones(9)))
    with pytest.raises(RuntimeError, match="dropout"), gw.rewrite(layer, outputs_for_params=same):
        torch.compile(layer, backend="aot_eager", fullgraph=True)(torch.ones(9))


def test_compiled_structures_frozen_parts_and_taps():
    from transformers.modeling_outputs import BaseModelOutput

    inner = Fn(
        lambda x, *, by: BaseModelOutput(last_hidden_state=x * by["n"], hidden_states=(x + 1,))
    )
    model = Fn(lambda m, x: gw.tap(m.f(x, by={"n": 2})[0], gw.rules.reverse(3)), f=inner)
    with gw.capture(model, "f") as seen:
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(1)).backward()
    record = seen["f"]
    assert record.kwargs == {"by": {"n": 2}} and record.output.hidden_states == (2,)
    assert record.grad_output.last_hidden_state == -3 and not record.output[0].requires_grad


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_in_place_module_changes_the_callers_tensor(breaks):
    def double(x):
        if breaks:
            torch._dynamo.graph_break()
        return x.mul_(2)

    def forward(m, x):
        h = x * 1
        m.f(h)
        return h * 1

    model, x = Fn(forward, f=Fn(double)), leaf(1)
    with gw.rewrite(model, "f", inputs=gw.rules.scale(3), outputs=gw.rules.scale(5)):
        y = torch.compile(model, backend="aot_eager", fullgraph=not breaks)(x)
    y.backward()
    assert (y, x.grad) == (2, 30)


def test_compiled_aliasing_that_a_copy_would_hide_is_refused():
    def forward(m, x):
        h = x * 1
        return m.f(h).mul_(2) + h

    model = Fn(forward, f=nn.Identity())
    with pytest.raises(RuntimeError, match="shares memory"), gw.rewrite(model, "f", outputs=same):
        torch.compile(model, backend="aot_eager", fullgraph=True)(leaf(1))


def test_what_cannot_be_traced_runs_eagerly_around_compiled_parts():
    model, x, log = Net(), torch.randn(5, 3), []
    model.by_hand(x, "params", clamped(0.05)).sum().backward()
    want = grads(model)
    gw.rewrite(model, "block.0", params=lambda g: log.append(g.sum().item()) or clamped(0.05)(g))
    gw.register_full_backward_hook(model.block[2], lambda *_: log.append("hook"))
    torch.compile(model, backend="aot_eager")(x).sum().backward()
    assert_close(grads(model), want)
    assert len(log) == 3 and log[0] == "hook"


def test_repeated_blocks_share_one_compilation():
    model, counter = (
        nn.Sequential(*(line(2) for _ in range(10))),
        CompileCounterWithBackend("eager"),
    )
    x = leaf(1)
    with gw.rewrite(model, "*", inputs=gw.rules.scale(0.5)), gw.capture(model, "*") as seen:
        for layer in model:
            layer.compile(backend=counter, fullgraph=True)
        model(x).backward()
    assert (x.grad, seen["3"].output, seen["3"].grad_output, counter.frame_count) == (1, 16, 1, 1)
