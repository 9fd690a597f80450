"""Run a block on made-up input before and after its change, to see that it computes the same.

A layout says where the units are, but not that they are independent. A forward may normalise across
them, or have their number written into it.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.containers import find_tensors
from gradwire.core.names import join, named_modules
from gradwire.selection.features import FeatureAxis, feature_axes, is_projection
from gradwire.selection.traced_layouts import copy_without_hooks
from gradwire.surgery.resizing import Resize
from gradwire.torch_compat.modules import own_buffers, own_parameters

_TOLERANCE = 1e-4  # of the largest value; float32 rounds a hundred times more finely


class Trial:
    """What one block computed before its change, with the units that are to be dropped at zero."""

    def __init__(self, resize: Resize) -> None:
        self._resize, self._input = resize, _made_up_input(resize)
        self._expected: Tensor | None = None
        twin = _plain_copy(resize.block.module)
        if twin is not None:
            self._silence(twin)
            try:
                self._expected = self._run(twin)
            except Exception:  # it takes more than one tensor
                self._expected = None

    @property
    def ran(self) -> bool:
        """Whether the block could be called with one tensor."""
        return self._expected is not None

    def check(self, changed: nn.Module) -> None:
        """Raise unless the changed block computes the same."""
        if self._expected is None or (twin := _plain_copy(changed)) is None:
            return
        try:
            found = self._run(twin)
        except Exception as error:
            raise self._resize.refusal(
                f"its forward then raises {type(error).__name__}, as if it had their number or "
                "their total width built in. Use gw.ablate, which keeps the size."
            ) from error
        limit = _TOLERANCE * self._expected.abs().max()
        if found.shape != self._expected.shape or ((found - self._expected).abs() > limit).any():
            raise self._resize.refusal(
                "its output would change, as if its forward mixed them or used their number. "
                "Use gw.ablate, which keeps the size."
            )

    def _silence(self, twin: nn.Module) -> None:
        block = self._resize.block
        twins = {module: twin.get_submodule(name) for name, module in named_modules(block.module)}
        for layer in block.layers:
            dropped = block.features(layer, self._resize.dropped).nonzero()[:, 0]
            for axis in layer.axes if layer.role == "out_of" and len(dropped) else ():
                store = own_parameters(twins[axis.module])
                weight: Any = store[axis.attribute]
                store[axis.attribute] = weight.index_fill(axis.dim, dropped, 0)

    def _run(self, twin: nn.Module) -> Tensor:
        """Return the output layer's result, which a scale that starts at zero cannot hide."""
        seen: list[Any] = []
        if (reader := dict(twin.named_modules()).get(self._resize.block.layout.out_of)) is not None:
            reader.register_forward_hook(lambda _, args, output: seen.append(output.clone()))
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autocast("cpu", enabled=False):
                seen.append(twin(self._input.clone()))
        return torch.cat([tensor.flatten().float() for tensor in find_tensors(seen)[1]])


def _made_up_input(resize: Resize) -> Tensor:
    block = resize.block
    path = join(block.name, block.layout.paths()[0])
    first = block.inventory.modules.get(path)
    if first is not None and is_projection(first):
        axis: FeatureAxis = feature_axes(path, first, "in")[0]
        rank = getattr(axis.module, axis.attribute).ndim
        width = axis.length(block.inventory)
    else:
        rank, width = 2, block.layer(block.layout.paths()[0], "out_of").width
    shape = (2, 4, width) if rank == 2 else (2, width, *[8] * (rank - 2))
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _plain_copy(block: nn.Module) -> nn.Module | None:
    """Copy a block in eval mode, in float32 on the CPU, unless some tensor has no values."""
    twin = copy_without_hooks(block)
    for module in twin.modules():
        module.training = False
        for store in (own_parameters(module), own_buffers(module)):
            for name, tensor in store.items():
                if tensor is not None:
                    if tensor.is_meta:
                        return None
                    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                    is_buffer = store is own_buffers(module)  # a forward may write to those
                    store[name] = tensor.detach().to("cpu", dtype, copy=is_buffer)
    return twin
