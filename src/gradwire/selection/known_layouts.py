"""The layouts that are known by a block's class or its layers' names, or that users register."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from torch import nn

from gradwire.core.arguments import brief
from gradwire.core.errors import SelectionError
from gradwire.core.handles import Handle
from gradwire.core.names import named_modules
from gradwire.selection.features import class_names, is_projection
from gradwire.selection.layouts import AttentionLayout, MLPLayout
from gradwire.selection.traced_layouts import contradicts

Layout: TypeAlias = MLPLayout | AttentionLayout
LayoutSource: TypeAlias = Layout | Callable[[Any], Layout | None]
L = TypeVar("L", MLPLayout, AttentionLayout)


def _multihead(block: nn.MultiheadAttention) -> AttentionLayout:
    parts = {"in_proj_weight": "qkv", "in_proj_bias": "qkv", "bias_k": "k", "bias_v": "v"}
    parts |= {f"{part}_proj_weight": part for part in "qkv"}
    into = {path: part for path, part in parts.items() if getattr(block, path) is not None}
    return AttentionLayout(into, "out_proj", block.num_heads)


def _gpt2(block: Any) -> AttentionLayout:
    into = {"q_attn": "q", "c_attn": "kv"} if block.is_cross_attention else {"c_attn": "qkv"}
    return AttentionLayout(into, "c_proj", block.num_heads)


def _timm(block: Any) -> AttentionLayout | None:
    # timm has many classes of these names; the ones in `_TIMM_HOMES` share this layout.
    if not any(kind.__module__ in _TIMM_HOMES for kind in type(block).__mro__):
        return None
    gate = {"gate": "q"} if getattr(block, "gate", None) is not None else {}
    return AttentionLayout({"qkv": "qkv", **gate}, "proj", block.num_heads)


_TIMM_HOMES = (
    "timm.layers.attention",
    "timm.models.vision_transformer",
    "timm.models.swin_transformer",
)
_EXPERTS = MLPLayout("gate_up_proj", "down_proj", fused=2)

# A fused projection's shape does not show its layout, so these go by `library.Class`.
_FUSED: dict[str, LayoutSource] = {
    "torch.MultiheadAttention": _multihead,
    "transformers.GPT2Attention": _gpt2,
    "transformers.GPTNeoXAttention": lambda block: AttentionLayout(
        {"query_key_value": "qkv"}, "dense", block.config.num_attention_heads, interleaved=True
    ),
    "transformers.Phi3Attention": lambda block: AttentionLayout(
        {"qkv_proj": "qkv"}, "o_proj", block.config.num_attention_heads
    ),
    "transformers.Phi3MLP": MLPLayout("gate_up_proj", "down_proj", fused=2),
    "transformers.BloomAttention": lambda block: AttentionLayout(
        {"query_key_value": "qkv"}, "dense", block.num_heads, interleaved=True
    ),
    "transformers.ModernBertAttention": lambda block: AttentionLayout(
        {"Wqkv": "qkv"}, "Wo", block.config.num_attention_heads
    ),
    "transformers.ModernBertMLP": MLPLayout("Wi", "Wo", fused=2),
    "transformers.MixtralExperts": _EXPERTS,
    "transformers.MixtralSparseMoeBlock": MLPLayout(
        "experts.gate_up_proj", "experts.down_proj", fused=2
    ),
    "timm.Attention": _timm,
    "timm.WindowAttention": _timm,
    "timm.GluMlp": MLPLayout("fc1", "fc2", fused=2),
}

# Separate projections are known by their usual names, in any class. The last is the output layer.
_MLP_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("fc1", "fc2"),
    ("fc1_g", "fc1_x", "fc2"),
    ("fc_in", "fc_out"),
    ("linear1", "linear2"),
    ("lin1", "lin2"),
    ("c_fc", "c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("wi", "wo"),
    ("wi_0", "wi_1", "wo"),
    ("intermediate.dense", "output.dense"),
)
_ATTENTION_NAMES = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("q_proj", "k_proj", "v_proj", "dense"),
    ("q_lin", "k_lin", "v_lin", "out_lin"),
    ("q", "k", "v", "o"),
    ("wq", "wk", "wv", "wo"),
    ("self.query", "self.key", "self.value", "output.dense"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
)
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")

_registered: list[tuple[type[nn.Module], LayoutSource]] = []


class _LayoutRegistration(Handle):
    def __init__(self, row: tuple[type[nn.Module], LayoutSource]) -> None:
        super().__init__()
        _registered.append(row)
        self._undo.callback(_registered.remove, row)


def register_layout(kind: type[nn.Module], layout: LayoutSource) -> Handle:
    """Teach `hidden_units` or `heads` a class of block, and its subclasses.

    Args:
        kind: The block's class. It may have both an MLP layout and an attention layout.
        layout: An `MLPLayout` or `AttentionLayout`, or a function from the block to one. It takes
            precedence over the built-in table and over earlier registrations.

    Returns:
        A handle whose `remove()` takes the layout out of the table again.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise SelectionError(f"register_layout takes a module class first, got {brief(kind)}.")
    if not (isinstance(layout, Layout) or callable(layout)) or isinstance(layout, type):
        raise SelectionError(
            f"The layout of {kind.__name__} must be a gw.MLPLayout, a gw.AttentionLayout or a "
            f"function that returns one, got {brief(layout)}."
        )
    return _LayoutRegistration((kind, layout))


def lookup(block: nn.Module, sort: type[L]) -> L | None:
    """Return the block's layout of the class `sort`, if one is registered or built in."""
    rows = [entry for kind, entry in reversed(_registered) if isinstance(block, kind)]
    rows += [_FUSED[kind] for kind in class_names(block) if kind in _FUSED]
    for row in rows:
        if isinstance(layout := _ask_for_layout(row, block) if callable(row) else row, sort):
            return layout
    for layout in _by_names(block):
        if isinstance(layout, sort) and not _misnamed(block, layout):
            return layout
    return None


def _ask_for_layout(function: Callable[[Any], object], block: nn.Module) -> object:
    label = f"The layout function of {type(block).__name__}"
    try:
        layout = function(block)
    except SelectionError:
        raise
    except Exception as error:
        raise SelectionError(
            f"{label} raised {type(error).__name__}. It is called as function(block); another "
            "can be given to gw.register_layout."
        ) from error
    if not isinstance(layout, Layout | None):
        raise SelectionError(f"{label} must return a layout or None, got {brief(layout)}.")
    return layout


def _misnamed(block: nn.Module, layout: Layout) -> bool:
    """Whether a user's own block has the usual layer names, but connects them differently."""
    customary = class_names(block)[0].startswith(("torch.Transformer", "transformers.", "timm."))
    return isinstance(layout, MLPLayout) and not customary and contradicts(block, layout)


def _by_names(block: nn.Module) -> Iterator[Layout]:
    layers = {name: m for name, m in named_modules(block) if is_projection(m)}
    direct = {name for name in layers if "." not in name}

    def fits(paths: tuple[str, ...]) -> bool:
        # With a further layer, such as an `fc3`, these may not be the whole block.
        return direct <= set(paths) <= layers.keys()

    for paths in filter(fits, _MLP_NAMES):
        yield MLPLayout(paths[:-1], paths[-1])
    for paths in filter(fits, _ATTENTION_NAMES):
        owner = block.get_submodule(paths[0].rpartition(".")[0])
        # Any other parameter could mix the heads, unless it has one entry for each, as sinks do.
        if (count := _head_count(owner, layers[paths[0]])) and all(
            parameter.shape == (count,) for parameter in owner.parameters(recurse=False)
        ):
            yield AttentionLayout(dict(zip(paths[:3], "qkv", strict=True)), paths[3], count)


def _head_count(owner: nn.Module, query: nn.Module) -> int | None:
    for name in _HEAD_COUNTS:
        if isinstance(count := getattr(owner, name, None), int):
            return count
    size, width = getattr(owner, "head_dim", None), getattr(query, "out_features", None)
    return width // size if isinstance(size, int) and isinstance(width, int) else None
