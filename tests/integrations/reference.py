"""A small GPT-2, rows for it, and their routed gradients by plain autograd."""

import copy

import torch
from torch import nn
from torch.func import functional_call

import gradwire as gw
from tests.support import gradients

LABELS = {"forget": "is_forget", "retain": "is_retain"}
UNITS = gw.hidden_units("**.mlp", slice(0, 5))
PAD = 0


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    size = {"vocab_size": 20, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(**size, **drops, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or the Trainer counts each row's first token as a target
    return model


def tokenizer(side="right"):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(20)}, unk_token="w2"))
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", mask_token="w1", padding_side=side
    )


def collator(side="right", **options):
    from transformers import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(tokenizer(side), **{"mlm": False} | options)


def rows(count=4):
    """Rows of unequal lengths, with a column of text and every kind of route."""
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "input_ids": torch.randint(2, 20, (length,), generator=generator).tolist(),
            "source": ["code", "prose", "web"][n % 3],
            "is_forget": n % 3 == 0,
            "is_retain": int(n % 3 == 1),
            "weight": [0.5, 0.0, -2.0, 1.0][n % 4],
            "marked": (torch.rand(length, generator=generator) < 0.5).tolist(),
        }
        for n in range(count)
        for length in [[3, 6, 4, 5][n % 4]]
    ]


def unit_masks(model):
    """`UNITS`, written out."""
    masks = {name: torch.zeros_like(p, dtype=torch.bool) for name, p in model.named_parameters()}
    for name, mask in masks.items():
        if "c_fc" in name:
            mask[..., :5] = True
        elif name.endswith("mlp.c_proj.weight"):
            mask[:5] = True
    return masks


def inputs_of(data, collate):
    return collate([{"input_ids": row["input_ids"]} for row in data])


def summed_loss(logits, labels):
    targets = labels[:, 1:].flatten()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")


def count_of(batches):
    return sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)


def per_example(model, batches, inside, outside, silenced=None, masks=None):
    """One backward for each row, of its share of the loss over all the batches' tokens."""
    masks = masks or unit_masks(model)
    model = copy.deepcopy(model)
    total = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    lines = [
        {key: value[n : n + 1] for key, value in batch.items()}
        for batch in batches
        for n in range(len(batch["labels"]))
    ]
    for n, line in enumerate(lines):
        model.zero_grad()
        off = bool(silenced and silenced[n])
        values = {name: p.masked_fill(masks[name] & off, 0) for name, p in model.named_parameters()}
        labels = line.pop("labels")
        logits = functional_call(model, values, (), line).logits
        (summed_loss(logits, labels) / count_of(batches)).backward()
        for name, grad in gradients(model).items():
            total[name] += grad * torch.where(masks[name], float(inside[n]), float(outside[n]))
    return total


def isolated(model, batches, data):
    """The gradients of `gw.isolate` on `UNITS`, by the rows' two labels."""
    forget, retain = ([bool(row[key]) for row in data] for key in ("is_forget", "is_retain"))
    return per_example(model, batches, [not r for r in retain], [not f for f in forget], retain)


def per_token(model, layer, run, weights):
    """The plain gradients, but for one linear layer's, which weigh each position."""
    model, seen = copy.deepcopy(model), {}
    module = model.get_submodule(layer)
    module.register_forward_hook(lambda _, args, y: seen.update(x=args[0].detach(), y=y))
    loss = run(model)
    seen["y"].retain_grad()
    loss.backward()
    found, grad = gradients(model), seen["y"].grad * weights[..., None]
    weight = torch.einsum("bto,bti->oi", grad, seen["x"])
    found[f"{layer}.weight"] = weight if isinstance(module, nn.Linear) else weight.T
    if module.bias is not None:
        found[f"{layer}.bias"] = grad.sum((0, 1))
    return found


def assert_close(found, expected, rtol=2e-4):
    """Compare each parameter's error with its own largest entry."""
    assert found.keys() == expected.keys()
    assert any(grad.any() for grad in expected.values())
    for name, grad in expected.items():
        error = (found[name] - grad).abs().max()
        assert error <= rtol * grad.abs().max() + 1e-8, f"{name} is off by {error}"
