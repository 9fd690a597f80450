"""LoRA adapters on bitsandbytes' real 4-bit and 8-bit layers, against plain autograd."""

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.integrations import reference as r
from tests.support import gradients

pytestmark = pytest.mark.slow
bnb = pytest.importorskip("bitsandbytes")

OPTIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4, twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 20}
    config = LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.1, use_cache=False)
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def qlora(folder, options, checkpointing=None):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    quantization = BitsAndBytesConfig(**options)
    base = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map="cpu"
    )
    base = prepare_model_for_kbit_training(base, bool(checkpointing), checkpointing)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(base, config).train()


def losses(model, ids):
    logits = model(input_ids=ids).logits[:, :-1].transpose(1, 2)
    return nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none").mean(1)


def trainable(model):
    return {k: g for k, g in gradients(model, clear=True).items() if "lora_" in k}


@pytest.mark.parametrize(
    ("kind", "checkpointing"),
    [
        ("nf4", None),
        ("nf4", {"use_reentrant": True}),
        ("fp4, twice", {"use_reentrant": False}),
        ("int8", None),
        ("int8", {"use_reentrant": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_isolating_some_adapters(kind, checkpointing, saved):
    model, ids = qlora(saved, OPTIONS[kind], checkpointing), torch.randint(20, (3, 5))
    assert any(isinstance(m, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt) for m in model.modules())
    inside = [p for k, p in model.named_parameters() if ".mlp." in k and "lora_" in k]
    each = []
    for n in range(3):  # forget, retain, neither
        kept = [p.detach().clone() for p in inside]
        for p in inside if n == 1 else ():
            p.data.zero_()
        losses(model, ids)[n].backward()
        each.append(trainable(model))
        for p, value in zip(inside, kept, strict=True):
            p.data.copy_(value)
    expected = {k: each[0 if ".mlp." in k else 1][k] + g for k, g in each[2].items()}
    split = gw.isolate(model, "**.mlp.*.lora_*")
    for _ in range(2):  # the second step runs from the memo
        with split.batch(forget=[True, False, False], retain=[False, True, False]):
            losses(model, ids).sum().backward()
        r.assert_close(trainable(model), expected)


def four_bit():
    return bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32)


def eight_bit(threshold):
    # In eval the CPU takes the integer kernels, as a GPU always does.
    return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=threshold).eval()


LAYERS = {"4-bit": four_bit, "8-bit": lambda: eight_bit(0.0), "outliers": lambda: eight_bit(1.5)}


def stack(kind):
    first, second = (LAYERS[kind]().to("cpu").requires_grad_(False) for _ in range(2))
    return nn.Sequential(first, nn.Linear(64, 64), second, nn.Linear(64, 1))


@pytest.mark.parametrize("kind", LAYERS)
def test_token_weights_pass_through_a_quantized_layer(kind):
    model, x, weights = stack(kind), torch.randn(3, 3, 64), torch.randn(3, 3)
    (model(x)[..., 0].square() * weights).sum().backward()
    expected = gradients(model, clear=True)
    with gw.route(model, {"all": gw.REST}).batch({"all": gw.per_token(weights)}):
        model(x).square().sum().backward()
    found = gradients(model)
    r.assert_close(*({k: g for k, g in each.items() if k[0] in "13"} for each in (found, expected)))


@pytest.mark.parametrize("kind", LAYERS)
def test_examples_along_the_features_are_refused(kind):
    model = stack(kind)[1:]
    model[0].register_forward_hook(lambda module, args, output: output.T)
    batch = gw.route(model, {"all": gw.REST}).batch({"all": torch.rand(64)})
    with pytest.raises(gw.RoutingError, match="bitsandbytes::"), batch:
        model(torch.randn(64, 64)).sum().backward()
