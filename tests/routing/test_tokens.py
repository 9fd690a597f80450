"""Token weights against a closed form: each layer's rows, weighed, times its plain gradient."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import gradwire as gw
from tests.routing.reference import assert_same, gradients, score
from tests.routing.token_refusals import refusing_tokens
from tests.routing.zoo import GROUPED, MOE, T5, ZOO, B, hf
from tests.support import slow_except

pytestmark = pytest.mark.usefixtures("float64")
TOKENWISE = (nn.Linear, Conv1D, nn.Embedding, nn.LayerNorm)


def closed_form(model, run, weights, names):
    """Run each named layer again on its own, with its output's gradient weighed by token."""
    calls, layers = [], [model.get_submodule(name) for name in names]
    hooks = [m.register_forward_hook(lambda m, a, y: calls.append((m, a, y))) for m in layers]
    total = run(model).sum()
    for hook in hooks:
        hook.remove()
    arriving = torch.autograd.grad(total, [y for _, _, y in calls])
    for (layer, args, y), grad in zip(calls, arriving, strict=True):
        layer(args[0].detach()).backward(grad * weights.reshape(*y.shape[:-1], 1))
    found = {key: grad for key, grad in gradients(model).items() if key.rpartition(".")[0] in names}
    model.zero_grad()
    return found


def tokenwise(model, keep=lambda name: True):
    named = model.named_modules()
    return [
        n for n, m in named if (isinstance(m, TOKENWISE) or "Norm" in type(m).__name__) and keep(n)
    ]


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(
    ("kind", "config"),
    [("gpt2", {}), ("llama", GROUPED), ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16})],
)
def test_language_models(kind, config, real):
    model, ids = hf(kind, **config).eval(), torch.randint(3, 40, (B, B))
    weights = 2.0 ** torch.randint(-2, 3, (B, B)) if real else torch.rand(B, B) < 0.5
    names = tokenwise(model, lambda name: "positions" not in name)
    positions = torch.arange(B).repeat(B, 1)
    expected = closed_form(
        model, lambda m: score(m(ids, position_ids=positions).logits), weights, names
    )
    with gw.route(model, {"all": names}).batch({"all": gw.per_token(weights)}):
        score(model(ids).logits).sum().backward()
    assert_same(gradients(model), expected)


def test_further_inputs_that_line_up_with_the_first():
    model, weights = hf("bert", "MaskedLM").eval(), torch.randn(B, B)
    ids, positions, segments = (torch.randint(n, (B, B)) for n in (40, 9, 2))
    names = tokenwise(model, lambda name: "embeddings" in name and "word" not in name)

    def run(m):
        return score(m(ids, position_ids=positions, token_type_ids=segments).logits)

    expected = closed_form(model, run, weights, names)
    with gw.route(model, {"all": names}).batch({"all": gw.per_token(weights)}):
        run(model).sum().backward()
    assert len(expected) == 4
    assert_same(gradients(model), expected)


@pytest.mark.parametrize(
    "name", slow_except(["OPT", "RoBERTa", "Qwen2-MoE", "Falcon", "DeBERTa-v2"], "OPT")
)
def test_every_parameter_takes_token_weights(name):
    assert refusing_tokens(f"transformers {name}") == []


def test_tokens_keep_their_weights_inside_experts():
    model = hf("mixtral", experts_implementation="eager", **MOE).eval()
    block, x, weights = model.model.layers[0].mlp, torch.randn(B, B, 16), torch.randn(B, B)
    (block(x).sin() * weights[..., None]).sum().backward()  # the block acts token by token
    expected = gradients(block)
    block.zero_grad()
    with gw.route(block, {"all": gw.REST}).batch({"all": gw.per_token(weights)}):
        block(x).sin().sum().backward()
    assert_same(gradients(block), expected, 1e-6)  # its router computes in float32


def test_time_major_weights_are_still_example_by_token():
    model, x, weights = nn.Linear(3, 1), torch.randn(B, B, 3), torch.randn(B, B)
    with gw.route(model, {"w": "weight"}, batch_dim=1).batch({"w": gw.per_token(weights)}):
        model(x).sum().backward()
    torch.testing.assert_close(model.weight.grad[0], torch.einsum("bt,tbc->c", weights, x))


def test_the_decoders_tokens():
    model = hf("t5", "Seq2SeqLM", T5, decoder_start_token_id=0).eval()
    source, target, weights = *torch.randint(3, 40, (2, B, B)), torch.randn(B, B)
    names = tokenwise(model, lambda name: "decoder" in name and "DenseReluDense" in name)

    def run(m):
        return score(m(source, decoder_input_ids=target).logits)

    expected = closed_form(model, run, weights, names)
    router = gw.route(model, {"mlp": names})
    with router.batch({"mlp": gw.per_token(weights, of=target)}):
        run(model).sum().backward()
    assert_same(gradients(model), expected)
    with pytest.raises(gw.RoutingError, match=r"decoder.*another sequence"):  # noqa: SIM117
        with router.batch({"mlp": gw.per_token(weights)}):
            run(model)


@pytest.mark.parametrize(
    ("name", "region", "culprit"),
    [
        ("nn.LSTM, batch first", gw.REST, "weight_ih_l0.*fused recurrence"),
        ("transformers T5", "encoder.**.relative_attention_bias", "relative_attention_bias.*pairs"),
    ],
)
def test_where_tokens_have_no_position(name, region, culprit):
    model, losses, _ = ZOO[name]()
    batch = gw.route(model, {"r": region}).batch({"r": gw.per_token(torch.rand(B, B))})
    with pytest.raises(gw.RoutingError, match=culprit), batch:
        losses(model)


def test_pooled_features_take_weights_per_example_only():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(B, B), nn.Linear(B, B)

        def forward(self, x):
            return self.head(self.embed(x).mean(1))

    model, x, weights = Pooling(), torch.randn(B, B, B), torch.randn(B, B)
    router = gw.route(model, {"embed": "embed", "head": "head"})
    with router.batch({"embed": gw.per_token(weights), "head": weights[:, 0]}):
        model(x).sum().backward()
    want = model.head.weight.sum(0) * weights.sum() / B
    torch.testing.assert_close(model.embed.bias.grad, want)
    with pytest.raises(gw.RoutingError, match=r"'head\.weight'.*pooled"):  # noqa: SIM117
        with router.batch({"embed": 1, "head": gw.per_token(weights)}):
            model(x)


def test_silenced_tokens_compute_without_the_units():
    model, ids = hf("gpt2").eval(), torch.randint(3, 40, (B, B))
    silent, twin = torch.rand(B, B) < 0.5, copy.deepcopy(model)
    keep = ~(silent[..., None] & (torch.arange(64) < 20))
    for block in twin.transformer.h:
        block.mlp.act.register_forward_hook(lambda m, args, y: y * keep)
    plain = twin(ids).logits
    score(plain).sum().backward()
    router = gw.route(model, {"units": gw.hidden_units("**.mlp", slice(0, 20))})
    with router.batch({"units": 1}, silence={"units": gw.per_token(silent)}):
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, plain)
        score(model(ids).logits).sum().backward()
    assert_same(gradients(model), gradients(twin))


def test_token_weights_may_depend_on_the_output():
    model, x = nn.Linear(3, 1), torch.randn(B, B, 3)
    with gw.route(model, {"w": "weight"}).batch() as batch:
        y = model(x)[..., 0]
        batch.assign({"w": gw.per_token(y > 0)})
    y.sum().backward()
    torch.testing.assert_close(model.weight.grad[0], x[y > 0].sum(0))
