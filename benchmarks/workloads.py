"""The models that the suites share."""

import torch
from torch import Tensor, nn

from benchmarks.harness import DEVICE


def gpt2(layers: int = 4, width: int = 384) -> nn.Module:
    """GPT-2 with vocabulary 2048 and 6 heads, without dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=2048,
        n_positions=128,
        n_embd=width,
        n_layer=layers,
        n_head=6,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return GPT2LMHeadModel(config).to(DEVICE)


def llama(
    layers: int = 4, width: int = 384, units: int = 1024, vocabulary: int = 2048
) -> nn.Module:
    """A Llama with 4 heads."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=units,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(DEVICE)


def narrow_llama(layers: int = 16) -> nn.Module:
    """A Llama of width 16 with vocabulary 64: a step is all overhead, as on a fast GPU."""
    return llama(layers, 16, 32, 64)


def tokens(batch: int = 8, length: int = 128, vocabulary: int = 2048) -> Tensor:
    """A batch of random token ids, by default for `gpt2`."""
    return torch.randint(vocabulary, (batch, length), device=DEVICE)


def example_losses(model: nn.Module, ids: Tensor) -> Tensor:
    """Each example's next-token loss."""
    logits = model(ids).logits
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1), ids.roll(-1, 1).flatten(), reduction="none"
    )
    return losses.view(ids.shape).mean(1)


def tiny_mlp() -> nn.Module:
    """Eight times `Linear(64, 64)` and ReLU: a step is nearly all overhead."""
    torch.manual_seed(0)
    pairs = [(nn.Linear(64, 64), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(DEVICE)
