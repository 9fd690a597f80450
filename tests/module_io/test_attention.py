"""Selecting softmax opens a fused attention."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import gradwire as gw
from tests.module_io.helpers import Fn, grads
from tests.support import DEVICE

MASK = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "bool mask": {"attn_mask": MASK},
    "float mask": {"attn_mask": MASK.float().log() + torch.arange(3)},
    "grouped": {"enable_gqa": True},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_an_opened_attention_equals_the_fused_one(options, autocast):
    module = Fn(lambda *qkv: F.scaled_dot_product_attention(*qkv, **OPTIONS[options]))
    heads = (4, 2, 2) if options == "grouped" else (4, 4, 4)
    qkv = [torch.randn(2, n, 3, 8, requires_grad=True) for n in heads]

    def run():
        with torch.autocast(DEVICE, enabled=autocast):
            output = module(*qkv)
        return output, torch.autograd.grad(output.sum(), qkv)

    want = run()
    with gw.capture(module, gw.op(F.softmax)) as seen:
        assert_close(run(), want, **({"atol": 0.03, "rtol": 0.03} if autocast else {}))
    assert_close(seen[":softmax"].output.sum(-1), torch.ones(2, 4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("corner", ["causal_lower_right", "causal_upper_left"])
def test_a_causal_bias_is_a_mask(corner):
    from torch.nn.attention import bias

    mask, q, k = getattr(bias, corner)(3, 5), torch.randn(1, 2, 3, 4), torch.randn(1, 2, 5, 4)
    module = Fn(lambda q, k: F.scaled_dot_product_attention(q, k, k, mask))
    want = module(q, k)
    with gw.capture(module, gw.op(F.softmax)):
        assert_close(module(q, k), want)


def test_opening_it_shows_no_other_op():
    module = Fn(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True) + x)
    with gw.capture(module, [gw.op(F.softmax), gw.op(torch.add)]) as seen:
        module(torch.randn(1, 2, 2))
    assert len(seen.calls(":add")) == 1


def language_model(family, **options):
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "llama":
        sizes |= {"intermediate_size": 8, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


@pytest.mark.slow
@pytest.mark.parametrize("beside", ["nothing", "frozen", "checkpoints", "routing"])
@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_language_models_at_their_default_attention(family, padding, beside):
    model, eager = language_model(family), language_model(family, attn_implementation="eager")
    assert model.config._attn_implementation == "sdpa"
    ids, real = torch.randint(9, (2, 5)), torch.ones(2, 5, dtype=torch.bool)
    real[0, {None: [], "left": [0, 1], "right": [3, 4]}[padding]] = False
    weights = torch.tensor([0.5, 2.0] if beside == "routing" else [1.0, 1.0])

    def losses(output):
        return (output.logits.square().sum(-1) * real).sum(1)

    plain = eager(ids, attention_mask=real, output_attentions=True)
    want = torch.autograd.grad(losses(plain).sum(), plain.attentions, retain_graph=True)
    (losses(plain) @ weights).backward()
    model.requires_grad_(beside != "frozen")
    if beside == "checkpoints":
        model.gradient_checkpointing_enable()
        for block in gw.select(model, "*.[hl]*.?").values():
            block.training = True  # without its children's dropout
    within = "**.self_attn" if family == "llama" else "**.attn"
    with gw.capture(model, gw.op(torch.softmax, within)) as seen:
        if beside == "routing":
            with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": weights}):
                loss = losses(model(ids, attention_mask=real)).sum()
        else:
            loss = losses(model(ids, attention_mask=real)).sum()
    loss.backward()
    rows = real[:, None, :, None]
    assert_close([seen[n].output * rows for n in seen], [a * rows for a in plain.attentions])
    pairs = rows & real[:, None, None]  # a padding token's value is arbitrary
    assert_close([seen[n].grad_output * pairs for n in seen], [grad * pairs for grad in want])
    if beside != "frozen":
        assert_close(grads(model), grads(eager))


@pytest.mark.slow
def test_a_vision_transformer():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(8, 4, embed_dim=8, depth=1, num_heads=2).eval()
    twin, x, kept = copy.deepcopy(model), torch.randn(2, 3, 8, 8), []
    assert model.blocks[0].attn.fused_attn
    twin.blocks[0].attn.fused_attn = False
    twin.blocks[0].attn.attn_drop.register_forward_hook(lambda m, args, out: kept.append(out))
    want = torch.autograd.grad(twin(x).square().sum(), kept)
    with gw.capture(model, gw.op(F.softmax, "blocks.*.attn")) as seen:
        model(x).square().sum().backward()
    record = seen["blocks.0.attn:softmax"]
    assert_close((record.output, record.grad_output), (*kept, *want))


@pytest.mark.parametrize("mode", ["training", "frozen", "no_grad"])
@pytest.mark.parametrize("within", ["layers.0", "layers.0.self_attn"])
def test_a_transformer_encoder_layer(within, mode):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 3, 4)
    padding, direction = torch.tensor([[False, False, True], [False] * 3]), torch.randn(2, 3, 4)
    attention = layer.self_attn
    projected = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = projected.view(2, 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
    want = (q @ k.mT / 2**0.5).masked_fill(padding[:, None, None], -torch.inf).softmax(-1)
    h = layer.norm1(x + attention.out_proj((want @ v).transpose(1, 2).flatten(2)))
    (grad,) = torch.autograd.grad(layer.norm2(h + layer._ff_block(h)), want, direction)
    model.train(mode == "training").requires_grad_(mode != "frozen")
    with gw.capture(model, gw.op(F.softmax, within)) as seen:
        with torch.set_grad_enabled(mode != "no_grad"):
            output = model(x, src_key_padding_mask=padding)
        if mode != "no_grad":
            output.backward(direction)
    record = seen[f"{within}:softmax"]
    assert_close((record.output, record.grad_output), (want, None if mode == "no_grad" else grad))
