"""MLP and attention blocks, and a reference for what selecting their units should mean."""

import copy

import torch
from torch import nn

import gradwire as gw
from tests.selection.support import masks, zero

IDS = torch.tensor([[1, 5, 2, 7], [3, 9, 4, 6]])
SIZES = {"vocab_size": 10, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}


def hf(family, **options):
    import transformers

    options = {"intermediate_size": 12, "pad_token_id": 0, **SIZES, **options}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options))
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    if options.get("add_cross_attention"):
        extra["encoder_hidden_states"] = torch.randn(2, 3, 16).double()
    return model, lambda m: m(input_ids=IDS, **extra)[0]


def on(model, *shape):
    x = torch.randn(shape).double()
    return model, lambda m: m(x)


class Custom(nn.Module):
    """Layers whose names and order of definition say nothing, or mislead."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def custom(run, *names):
    return on(Custom(run, **{name: nn.Linear(6, 6) for name in names}), 3, 6)


def silenced(model, where, reader, features):
    """Copy the model, and have each block's last layer see zeros in place of some features."""
    model = copy.deepcopy(model)
    dim = 1 if isinstance(model, nn.Sequential) else -1
    for block in gw.select(model, where).values():
        block.get_submodule(reader).register_forward_pre_hook(
            lambda _, args: args[0].index_fill(dim, features(args[0].shape[dim]), 0)
        )
    return model


def check(model, run, region, reference):
    """The region is what zeroing the units makes irrelevant: no less, and no more."""
    model.requires_grad_()
    before, inside = run(model), masks(model, region)
    expected = run(reference.requires_grad_())
    assert not torch.allclose(before, expected)
    probe = torch.randn_like(before)
    before.backward(probe)
    expected.backward(probe)
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        if p.grad is not None and "relative_" not in name:  # position biases are left out
            # A key's bias has no effect under softmax, but for rounding.
            matters = p.grad.abs() > 1e-7
            unused = q.grad == 0
            mask = inside.get(name, torch.zeros_like(matters))
            assert torch.equal(mask & matters, unused & matters), name
    zero(model, region)
    torch.testing.assert_close(run(model), expected)


def fused():
    def run(m, x):
        pairs = m.fc1(x).unflatten(-1, (6, 2))
        return m.fc2(pairs[..., 0].sigmoid() * pairs[..., 1])

    return on(Custom(run, fc1=nn.Linear(4, 12), fc2=nn.Linear(6, 2)), 3, 4)
