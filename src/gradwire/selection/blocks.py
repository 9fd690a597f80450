"""The hidden units of MLP blocks and the heads of attention blocks."""

from torch import nn

from gradwire.core.errors import SelectionError, suggest
from gradwire.core.names import describe, join, named_modules
from gradwire.selection.features import FeatureAxis, FeatureSide, feature_axes, feature_count
from gradwire.selection.index import Chosen, Index
from gradwire.selection.known_layouts import Layout, lookup
from gradwire.selection.layouts import AttentionLayout, MLPLayout
from gradwire.selection.regions import Inventory, Pieces, RegionSpec
from gradwire.selection.traced_layouts import traced_layout
from gradwire.selection.where import Where, checked_where
from gradwire.torch_compat.modules import own_parameters


def _axes_at(inventory: Inventory, name: str, path: str, side: FeatureSide) -> list[FeatureAxis]:
    """Return the feature axes of the layer or bare parameter at `path` in the block `name`."""
    full = join(name, path)
    if full in inventory.modules:
        return feature_axes(full, inventory.modules[full], side)
    parent, _, attribute = full.rpartition(".")
    if full not in inventory.by_name:
        known = [*inventory.modules, *inventory.by_name]
        raise SelectionError(
            f"The layout of {describe(name, inventory.modules[name])} names {full!r}, which is "
            f"neither a layer nor a real parameter.{suggest(full, known)}"
        )
    owner = inventory.modules[parent]
    parameter = own_parameters(owner)[attribute]
    assert parameter is not None
    last = side == "in" or parameter.ndim == 1 or "bias" in attribute
    return [FeatureAxis(owner, attribute, -1 if last else -2)]


class _Units(RegionSpec):
    """Some hidden units of each selected block: the weights into them, and those out of them."""

    # Words for messages, which `_Heads` overrides.
    function = "hidden_units"
    noun = "hidden units"
    layout_class = "MLPLayout"

    def __init__(self, where: Where, index: Index) -> None:
        self.where, self.index = checked_where(where), Chosen(index)

    def known_layout(self, block: nn.Module) -> Layout | None:
        return lookup(block, MLPLayout)

    def layout(self, block: nn.Module) -> Layout | None:
        return self.known_layout(block) or traced_layout(block)

    def pieces(self, inventory: Inventory) -> Pieces:
        for name, block in inventory.select(self.where).items():
            if (layout := self.layout(block)) is None:
                raise self._unknown(inventory, name)
            yield from self._of_block(inventory, name, layout)

    def _of_block(self, inventory: Inventory, name: str, layout: Layout) -> Pieces:
        label = describe(name, inventory.modules[name])
        readers = _axes_at(inventory, name, layout.out_of, "in")
        read = feature_count(inventory, label, readers)
        if not (count := layout.count(read)):
            raise self._misfit(label, f"{layout.out_of!r} has {read} inputs", layout)
        flags, size = self.index.flags(count, f"{self.noun} of {label}"), read // count
        for axis in readers:
            yield from axis.pieces(inventory, flags.repeat_interleave(size))
        for path in layout.paths():
            writers = _axes_at(inventory, name, path, "out")
            written = feature_count(inventory, label, writers)
            if (rows := layout.spread(path, flags, size, written)) is None:
                found = f"{path!r} has {written} outputs and {layout.out_of!r} has {read} inputs"
                raise self._misfit(label, found, layout)
            for axis in writers:
                yield from axis.pieces(inventory, rows)

    def _misfit(self, label: str, found: str, layout: Layout) -> SelectionError:
        return SelectionError(
            f"Cannot find the {self.noun} of {label}: {found}, which does not fit {layout}. "
            f"Shapes do not tell how a projection is fused: state it with gw.register_layout."
        )

    def _unknown(self, inventory: Inventory, name: str) -> SelectionError:
        block = inventory.modules[name]
        parent = name.rpartition(".")[0]
        near = [*named_modules(block, name), (parent, inventory.modules[parent])]
        known = next((n for n, module in near if self.known_layout(module)), None)
        hint = "" if known is None else f"It knows {describe(known, inventory.modules[known])}. "
        return SelectionError(
            f"gradwire does not know how {describe(name, block)} lays out its {self.noun}. {hint}"
            f"Describe the block with gw.register_layout({type(block).__name__}, "
            f"gw.{self.layout_class}(...)), or list gw.out_features and gw.in_features of its "
            "layers."
        )

    def __repr__(self) -> str:
        return f"{self.function}({self.where!r}, {self.index!r})"


class _Heads(_Units):
    """Some heads of each selected attention block. Their layout is never found by tracing."""

    function = noun = "heads"
    layout_class = "AttentionLayout"

    def known_layout(self, block: nn.Module) -> Layout | None:
        return lookup(block, AttentionLayout)

    def layout(self, block: nn.Module) -> Layout | None:
        return self.known_layout(block)


def hidden_units(where: Where, index: Index) -> RegionSpec:
    """Return the region of some units of each selected MLP block, plain, gated or fused.

    It holds the weights and biases into those units, and the weights out of them.

    Args:
        where: The blocks: modules that hold both the layers into the units and the one out.
            A block of unknown layout is refused when the region is used; see `register_layout`.
        index: An int, slice, range, list, or integer or bool array. It is copied now.
    """
    return _Units(where, index)


def heads(where: Where, index: Index) -> RegionSpec:
    """Return the region of some heads of each selected attention block.

    It holds their query, key and value weights and biases, and the output weights that read them.
    A key or value that a group of heads shares is included only if the whole group is named.

    Args:
        where: The blocks: modules that hold all four projections. A block of unknown layout is
            refused when the region is used; see `register_layout`.
        index: The query heads: an int, slice, range, list, or integer or bool array.
    """
    return _Heads(where, index)
