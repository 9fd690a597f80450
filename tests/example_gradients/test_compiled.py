import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.example_gradients import reference as r
from tests.routing.custom_models import BODIES, Custom
from tests.routing.reference import assert_same, compiled_routing, mlp, score
from tests.routing.zoo import hf
from tests.support import gradients

pytestmark = [pytest.mark.usefixtures("float64"), compiled_routing, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def check(model, compiled, draw, read=lambda out: out, rtol=1e-9, clips=(1.0, 0.1)):
    dot, probe = r.direction(model), gw.per_example(compiled)
    for clip in clips:
        x = draw()
        with torch.compiler.set_stance("force_eager"):
            stacks = r.by_example(model, lambda m, x=x: score(read(m(x))))
        norms = r.flat(stacks).norm(dim=1)
        each = r.run(probe, lambda m, x=x: score(read(m(x))), compiled, dot=dot, clip=clip)
        r.close(each.norms, norms, rtol)
        r.close(each.dots, r.dots(stacks, dot), rtol)
        weights = ((clip or torch.inf) / norms).clamp(max=1)
        expected = {name: torch.tensordot(weights, stack, 1) for name, stack in stacks.items()}
        assert_same(gradients(model), expected, rtol)


def test_inductor_compiles_a_tied_model_with_a_position_table_once():
    model = hf("gpt2", num_hidden_layers=1).eval()
    compiled = torch.compile(model, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(model, compiled, lambda: torch.randint(3, 40, (4, 4)), lambda out: out.logits)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_batch_sizes_with_and_without_clipping(backend):
    model, sizes = mlp(), [3, 5, 7]
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    check(model, compiled, lambda: torch.randn(sizes.pop(), 4), clips=(None, 0.1, None))


@pytest.mark.parametrize("name", ["einsum", "tied", "weights in place", "position dropout"])
def test_unusual_uses(name):
    model = Custom(BODIES[name])
    check(
        model,
        torch.compile(model, backend="aot_eager"),
        lambda: torch.randn(4, 4, 4),
        clips=(None, 0.1),
    )


def test_a_compiled_block_that_gets_a_derived_tensor():
    block = torch.compile(lambda x, w: (x @ w).tanh() + w[0], backend="aot_eager", fullgraph=True)
    model = Custom(lambda m, x: block(block(x, (m.w * m.s).T), m.w.sin()))
    check(model, model, lambda: torch.randn(4, 4, 4), clips=(None, 0.1))


def test_a_checkpoint():
    model = Custom(
        lambda m, x: checkpoint(lambda x: (x @ m.w.T).tanh(), x * m.v, use_reentrant=False)
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    check(model, compiled, lambda: torch.randn(4, 4, 4))


def test_a_rule_on_the_parameters():
    model = mlp()
    with gw.rewrite(model[0], params=gw.rules.scale(3.0)):
        check(model, torch.compile(model, backend="aot_eager"), lambda: torch.randn(4, 4))


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(weight: torch.Tensor) -> torch.Tensor:
    return weight + torch.randn_like(weight)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, grad: grad)


def test_an_unknown_random_op_on_a_parameter_is_refused():
    model = Custom(lambda m, x: x @ jitter(m.w))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.raises(gw.RoutingError, match="draws random numbers"):
        r.run(gw.per_example(model), lambda m: score(m(torch.randn(3, 4))), compiled)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_use_in_a_custom_function_is_refused(backend):
    model = nn.Sequential(nn.Linear(4, 4), Custom(lambda m, x: Product.apply(x, m.w)))
    compiled = torch.compile(model, backend=backend)
    with pytest.raises(gw.RoutingError, match=r"1\.w"):
        r.run(gw.per_example(model), lambda m: score(m(torch.randn(3, 4))), compiled)
