"""Where a module keeps its parameters and buffers."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradwire.core.private.compiler import with_side_effects

PARAMETERS, BUFFERS = "_parameters", "_buffers"
_MANAGED = frozenset([*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"])


def own_attributes(module: nn.Module) -> list[str]:
    """Name a module's attributes, apart from those that PyTorch keeps for it."""
    return [name for name in module.__dict__ if name not in _MANAGED]


@contextmanager
def recached(layer: nn.RNNBase) -> Iterator[None]:
    """Have a recurrent layer use the weights that it reads now. Its own refresh moves them."""
    before = layer._flat_weights, layer._flat_weight_refs
    weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
    layer._flat_weights = weights
    layer._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]
    try:
        yield
    finally:
        layer._flat_weights, layer._flat_weight_refs = before


def swapped(
    owners: dict[nn.Module, tuple[Any, ...]],
    store: str,
    stand_in: Callable[[tuple[Any, ...], Tensor], Tensor],
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    """While Dynamo traces, call a function with stand-ins in the modules' own dicts."""
    swaps = []
    for module, path in owners.items():
        tensors = module._parameters if store == PARAMETERS else module._buffers
        for name, tensor in tensors.items():
            if tensor is not None:
                swaps.append((tensors, name, tensor, stand_in((*path, name), tensor)))
    with_side_effects(_fill)([(tensors, name, new) for tensors, name, _, new in swaps])
    output = function(*args)
    with_side_effects(_fill)([(tensors, name, old) for tensors, name, old, _ in swaps])
    return output


def _fill(places: list[tuple[Any, str, Tensor]]) -> None:
    for tensors, name, tensor in places:
        tensors[name] = tensor


def awaits_forward_hooks(module: nn.Module) -> bool:
    """Whether forward hooks will get the output of the module's `forward` that is running."""
    if not (module._forward_hooks or nn.modules.module._global_forward_hooks):
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(nn.modules.module):
        frame = frame.f_back
    called = frame is not None and frame.f_code.co_name == "inner"
    return called and frame.f_locals["self"] is module and frame.f_locals["result"] is None


def forward_is_the_class_s(module: nn.Module) -> bool:
    """Whether nobody but gradwire has set a `forward` on this instance."""
    from gradwire.core.calls import _CHAIN

    chain = vars(module).get(_CHAIN)
    return "forward" not in vars(module) if chain is None else chain.replaced is None
