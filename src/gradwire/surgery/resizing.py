"""Work out a block's tensors and size attributes with more or fewer units."""

import copy
import dataclasses
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradwire.core.errors import GradwireError
from gradwire.core.names import describe, join, named_modules
from gradwire.core.quantized import is_quantized
from gradwire.core.shards import is_sharded
from gradwire.selection.blocks import BlockLayer, CheckedBlock
from gradwire.selection.features import FeatureAxis, class_names
from gradwire.selection.layouts import AttentionLayout
from gradwire.surgery.edits import Edit
from gradwire.torch_compat.fsdp import is_fsdp_managed

# A layer's own size attributes, by its role. `nx` and `nf` are those of Hugging Face's `Conv1D`.
_LAYER_SIZES = {
    "out_of": ("in_features", "in_channels", "nx"),
    "into": ("out_features", "out_channels", "nf"),
    "each": ("num_features", "num_parameters"),
}
# A block's attribute is taken for a size only if both its name and its value say so.
_UNIT_SIZES = re.compile(r"inter|inner|ffn?_|_ffn?$|mlp_|feedforward|units|hidden_(feat|chan)")
_WIDTH_SIZES = re.compile(r"hid|width|mid|planes")  # these may also mean the block's own width
_HEAD_COUNTS = re.compile(r"^(n|num)?_?(\w+_)?heads$|^n_?head$")
_HEAD_WIDTHS = re.compile(r"attn_dim|inner_dim|all_head_size")
_PER_CHANNEL = ("torch._NormBase", "torch.PReLU")
_START_VALUES = {"weight": 1.0, "running_var": 1.0}


class Resize:
    """One block's change: units are added at its end, or some are dropped.

    Attributes:
        dropped: A flag for each present unit.
        count: The number of units afterwards.
        layers: The layers that change, with those that have numbers of their own for each unit.
        groups: The present number of key-value heads. For an MLP, the number of units.
    """

    def __init__(
        self, block: CheckedBlock, *, added: int = 0, dropped: Tensor | None = None
    ) -> None:
        self.block, self.added = block, added
        none = torch.zeros(block.count, dtype=torch.bool, device="cpu")
        self.dropped = none if dropped is None else dropped
        self.count = block.count + added - int(self.dropped.sum())
        self.is_attention = isinstance(block.layout, AttentionLayout)
        self.layers = block.layers + list(self._per_unit_layers())
        self.groups = block.count
        if isinstance(layout := block.layout, AttentionLayout):
            into = (layer for layer in block.layers if layer.role == "into")
            self.groups = min(layout.groups(each.path, block.size, each.width) for each in into)
        self._check()

    def refusal(self, cause: str) -> GradwireError:
        """Return the error for a change that cannot be made."""
        verb = "grow" if self.added else "cut"
        return GradwireError(f"Cannot {verb} the {self.block.noun} of {self.block.label}: {cause}")

    def scaled(self, width: int) -> int:
        """Return the new value of a size that is proportional to the number of units."""
        return width * self.count // self.block.count

    def _per_unit_layers(self) -> Iterator[BlockLayer]:
        block = self.block
        if self.is_attention:
            for name, parameter in block.module.named_parameters(recurse=False):
                if parameter.shape == (block.count,) and name not in block.layout.paths():
                    yield block.layer(name, "each")  # attention sinks
            return
        for path, norm in (block.norms() or {}).items():
            if not set(_PER_CHANNEL).intersection(class_names(norm)):
                raise self.refusal(
                    f"{describe(join(block.name, path), norm)} normalises across them, so the "
                    "others' values would change. Use gw.ablate, which keeps the size."
                )
            tensors = [*norm.named_parameters(recurse=False), *norm.named_buffers(recurse=False)]
            axes = [FeatureAxis(norm, name, 0) for name, tensor in tensors if tensor.ndim == 1]
            width = vars(norm).get("num_features") or vars(norm)["num_parameters"]
            yield BlockLayer(path, "each", axes, width)

    def _check(self) -> None:
        block = self.block
        members = self.dropped.view(self.groups, -1)
        if self.added % members.shape[1] or (members.any(1) != members.all(1)).any():
            raise self.refusal(
                f"each run of {members.shape[1]} heads shares a key and a value. Add or remove "
                "whole runs."
            )
        if not self.count:
            raise self.refusal("none would be left. Keep at least one.")
        for layer in self.layers:
            path = join(block.name, layer.path)
            if "peft.BaseTunerLayer" in class_names(block.inventory.modules.get(path, nn.Module())):
                raise self.refusal(
                    f"{path!r} has an adapter. Merge it first, or add it afterwards."
                )
            for axis in layer.axes:
                self._check_tensor(path, axis)

    def _check_tensor(self, path: str, axis: FeatureAxis) -> None:
        block, tensor = self.block, getattr(axis.module, axis.attribute)
        if getattr(axis.module, "groups", 1) != 1:
            raise self.refusal(f"{path!r} is a grouped convolution. Use gw.ablate.")
        if is_sharded(tensor) or is_fsdp_managed(axis.module):
            raise self.refusal(f"{path!r} is sharded. Do it on the plain model.")
        if is_quantized(tensor):
            raise self.refusal(f"{path!r} is quantized. Do it before quantizing.")
        if slot := block.inventory.by_place.get((axis.module, axis.attribute)):
            # A block that is used several times is fine. A layer that something else uses is not.
            inside = sum(module is axis.module for _, module in named_modules(block.module))
            uses = sum(module is block.module for module in block.inventory.modules.values())
            if len(slot.names) > inside * uses:
                raise self.refusal(f"{slot.names[0]!r} is tied to {slot.names[1]!r}. Untie them.")

    def new_features(self, layer: BlockLayer) -> Tensor:
        """Return a flag for each feature that the layer has after growing: whether it is new."""
        grown = copy.copy(self.block)
        grown.count = self.count
        if isinstance(layout := grown.layout, AttentionLayout):
            groups = layout.key_value_heads and self.scaled(layout.key_value_heads)
            grown.layout = dataclasses.replace(layout, heads=self.count, key_value_heads=groups)
        flags = torch.arange(self.count, device="cpu") >= self.block.count
        return grown.features(dataclasses.replace(layer, width=self.scaled(layer.width)), flags)

    def resize_tensors(self, tensors: dict[tuple[nn.Module, str], Tensor]) -> None:
        """Put each resized tensor in `tensors`, starting from the one that is there, if any."""
        # Zeros come first, so that a new unit of a middle layer reads the other new units.
        for layer in sorted(self.layers, key=lambda layer: layer.role != "out_of"):
            if self.added:
                old = (~self.new_features(layer)).nonzero()[:, 0]
            else:
                old = (~self.block.features(layer, self.dropped)).nonzero()[:, 0]
            for axis in layer.axes:
                place = (axis.module, axis.attribute)
                tensor = tensors.get(place, getattr(*place)).detach()
                index = old.to(tensor.device)
                if self.added:
                    wide = self._start_values(layer, axis, tensor)
                    tensors[place] = wide.index_copy_(axis.dim, index, tensor)
                else:
                    tensors[place] = tensor.index_select(axis.dim, index)

    def _start_values(self, layer: BlockLayer, axis: FeatureAxis, old: Tensor) -> Tensor:
        shape = list(old.shape)
        shape[axis.dim] = self.scaled(layer.width)
        new = old.new_zeros(shape)
        if old.is_meta or layer.role == "out_of":
            return new
        if isinstance(axis.module, nn.PReLU):
            return new.fill_(axis.module.init)
        if layer.role == "each":
            return new.fill_(_START_VALUES.get(axis.attribute, 0.0))
        if old.ndim == 1 or "bias" in axis.attribute:
            return new
        # As large as the present weights, so that new units are about as active as the others.
        spread = float(torch.linalg.vector_norm(old, dtype=_wide(old))) / old.numel() ** 0.5
        return new.normal_(std=spread if spread > 0 else (layer.width / old.numel()) ** 0.5)

    def size_edits(self) -> Iterator[Edit]:
        """Yield the new size attributes of the layers and of the block."""
        block = self.block
        for layer in self.layers:
            if (module := block.inventory.modules.get(join(block.name, layer.path))) is not None:
                for name in _LAYER_SIZES[layer.role]:
                    if name in vars(module):
                        yield Edit(module, name, self.scaled(layer.width))
        owners = {block.layout.paths()[0].rpartition(".")[0], ""}
        for module in {block.inventory.modules[join(block.name, n).rstrip(".")] for n in owners}:
            for name, value in vars(module).items():
                if type(value) is int and self._is_size(name, value):
                    yield Edit(module, name, self.scaled(value))

    def _is_size(self, name: str, value: int) -> bool:
        block = self.block
        if self.is_attention:
            is_count = value in (block.count, self.groups) and _HEAD_COUNTS.search(name)
            return bool(
                is_count or (value == block.count * block.size and _HEAD_WIDTHS.match(name))
            )
        if value != block.count:
            return False
        is_wider = block.layer(block.layout.out_of, "into").width != block.count
        return bool(_UNIT_SIZES.search(name) or (is_wider and _WIDTH_SIZES.search(name)))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def tensor_edits(resizes: list[Resize]) -> list[Edit]:
    """Return the new parameters and buffers. The present ones are not written to."""
    tensors: dict[tuple[nn.Module, str], Tensor] = {}
    for resize in resizes:
        resize.resize_tensors(tensors)
    edits = []
    for (module, attribute), new in tensors.items():
        old = getattr(module, attribute)
        if not old.is_contiguous() and old.is_contiguous(memory_format=torch.channels_last):
            new = new.contiguous(memory_format=torch.channels_last)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        edits.append(Edit(module, attribute, new))
    return edits
