"""In how many of transformers' language families `gw.heads` and `gw.hidden_units` know the blocks.

Each family is built from its default config, on the meta device. Where a tiny instance runs too,
the layout is checked by its effect: the ablation must zero that one head or unit, and no other.
"""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import gradwire as gw
from gradwire.selection import Inventory
from gradwire.selection.known_layouts import lookup

KINDS = {"heads": (gw.heads, gw.AttentionLayout), "units": (gw.hidden_units, gw.MLPLayout)}
TINY = {
    **{"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "pad_token_id": 0},
}


def build(family: str, device: str, sizes: dict[str, int]) -> nn.Module | None:
    import transformers as hf
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    auto = hf.AutoModelForCausalLM if family in CAUSAL else hf.AutoModelForMaskedLM
    with contextlib.suppress(Exception), torch.device(device):  # a config may need more than this
        default = hf.AutoConfig.for_model(family)
        own = {key: size for key, size in sizes.items() if hasattr(default, key)}
        return auto.from_config(hf.AutoConfig.for_model(family, **own)).eval()
    return None


def find_block(model: nn.Module, region: Callable[..., Any]) -> str | None:
    """Return the name of a block in the text layers that has a known layout."""
    inventory, tried = Inventory(model), set()
    for name, module in model.named_modules():
        place = (type(module), re.sub(r"\d+", "", name))
        if place not in tried and re.search(r"\.\d", name) and not re.search("vis|audio", name):
            tried.add(place)
            with contextlib.suppress(gw.SelectionError):
                inventory.resolve(region(name, 0))
                return name
    return None


@torch.no_grad()
def has_its_effect(model: nn.Module, region: Callable[..., Any], sort: type) -> bool | None:
    """Compare the ablation of a block's item 1 with zeroing it where the last layer reads it."""
    if (name := find_block(model, region)) is None:
        return None
    block, seen = model.get_submodule(name), []
    layout: Any = lookup(block, sort)
    if (reader := dict(block.named_modules()).get(layout and layout.out_of)) is None:
        return None  # a bare weight, which has no hook; or a layout that was traced
    with reader.register_forward_hook(lambda _, args, out: seen.append((args[0], out.clone()))):
        try:
            model(input_ids=torch.arange(3, 11)[None])
        except Exception:  # this family does not run at that size
            return None
        with gw.ablate(model, region(name, 1)):
            calls = len(seen)
            model(input_ids=torch.arange(3, 11)[None])
    if not calls:
        return None
    read = seen[0][0].unflatten(-1, (getattr(layout, "heads", seen[0][0].shape[-1]), -1)).clone()
    read[..., 1, :] = 0
    return torch.allclose(reader(read.flatten(-2)), seen[calls][1], atol=1e-6)


def main() -> None:
    from transformers import logging
    from transformers.models.auto import modeling_auto as auto

    logging.set_verbosity_error()
    families = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    known: dict[str, dict[str, bool]] = {kind: {} for kind in KINDS}
    checked: dict[str, dict[str, bool | None]] = {kind: {} for kind in KINDS}
    with warnings.catch_warnings(action="ignore"):
        for family in sorted(families):
            if (model := build(family, "meta", {})) is None:
                continue
            if not any("Attention" in type(module).__name__ for module in model.modules()):
                continue
            tiny = build(family, "meta", TINY)
            is_tiny = tiny is not None and sum(p.numel() for p in tiny.parameters()) < 2e7
            tiny = build(family, "cpu", TINY) if is_tiny else None
            for kind, (region, sort) in KINDS.items():
                known[kind][family] = find_block(model, region) is not None
                checked[kind][family] = tiny and has_its_effect(tiny, region, sort)
    for kind, found in known.items():
        results = [family for family, result in checked[kind].items() if result is not None]
        print(f"\nLayouts of {kind}: known in {sum(found.values())} of {len(found)} families")
        print("  not known:", *[family for family in found if not found[family]])
        print(
            f"  checked by effect: {len(results)}; others change too in:",
            *[f for f in results if not checked[kind][f]],
        )
