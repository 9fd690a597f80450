"""Rules and captures under `torch.compile`."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import SIDES, Fn, grads, leaf, line, same
from tests.module_io.net import Net, block_edges, clamped, fields
from tests.rewriting.layers import LAYERS, by_two_backwards, inactive_only
from tests.support import DEVICE

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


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


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("reentrant", [None, False])
def test_compiles_once_however_the_mask_changes(side, reentrant):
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
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler(DEVICE, init_scale=8)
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


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_pending_forwards_of_a_compiled_block_keep_their_masks_after_removal(reentrant):
    block, keep = nn.Sequential(nn.Tanh(), nn.Tanh()), torch.tensor([True, False])
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    xs, ys = [leaf(0, 0), leaf(0, 0)], []
    with gw.rewrite(block, "*", inputs=gw.rules.mask(keep)):
        for x in xs:
            plain = reentrant is None
            ys.append(compiled(x) if plain else checkpoint(compiled, x, use_reentrant=reentrant))
            keep.logical_not_()
    keep.fill_(True)
    sum(ys).sum().backward()
    assert [x.grad.tolist() for x in xs] == [[1, 0], [0, 1]]
    assert "forward" not in vars(block[0])


def test_rules_on_every_level_of_a_deep_model_compile():
    model, x, limit = line(2), leaf(1), sys.getrecursionlimit()
    for _ in range(7):
        model = nn.Sequential(model)
    with gw.rewrite(model, "**", inputs=gw.rules.scale(2), params=same), gw.capture(model, "**"):
        torch.compile(model, backend="eager", fullgraph=True)(x).backward()
    assert x.grad == 2**9 and sys.getrecursionlimit() == limit


def test_a_tap_whose_factory_breaks_the_graph():
    @gw.at_forward
    def by_sum(site):
        torch._dynamo.graph_break()
        return gw.rules.scale(site.value.sum().item())

    x = leaf(1.0, 2.0)
    torch.compile(lambda x: gw.tap(x * 2, by_sum).relu_(), backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [12, 12]
