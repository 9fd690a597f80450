"""Attributes set on a user's module that its copies and pickles leave behind."""

import copy
import warnings
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch import nn

from gradwire.core.errors import GradwireError, GradwireWarning
from gradwire.core.private.modules import REPLICATE

_MISSING: Any = object()


class _Overlay:
    """Stands as the module's `__getstate__`, and remembers what each attribute replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.attributes: dict[str, tuple[Any, Any]] = {}  # name -> (ours, what it replaced)

    def put(self, name: str, value: Any) -> None:
        state = vars(self.module)
        ours, replaced = self.attributes.get(name, (_MISSING, _MISSING))
        if state.get(name, _MISSING) is not ours:
            replaced = state.get(name, _MISSING)
        self.attributes[name] = (value, replaced)
        state[name] = value

    def strip(self, state: dict[str, Any], name: str) -> None:
        ours, replaced = self.attributes[name]
        if state.get(name) is not ours:  # someone has put their own on top: theirs stays
            return
        if replaced is _MISSING:
            del state[name]
        else:
            state[name] = replaced

    def plain(self, state: dict[str, Any]) -> dict[str, Any]:
        state = dict(state)
        for name in self.attributes:
            self.strip(state, name)
        return state

    def __call__(self) -> Any:
        if get_spawning_popen() is not None:  # a copy that the user may not know of
            warnings.warn(
                "A model that gradwire is attached to is being sent to a spawned process, which "
                "gets a plain copy: no routes, rules or holds. Attach them in that process.",
                GradwireWarning,
                stacklevel=1,
            )
        state = type(self.module).__getstate__(self.module)
        return self.plain(state) if isinstance(state, dict) else state

    def deepcopy(self, memo: dict[int, Any]) -> Any:
        # A class's own `__deepcopy__` (parametrized modules have one) reads `__dict__` directly.
        twin = object.__new__(type(self.module))
        vars(twin).update(self.plain(vars(self.module)))
        memo[id(self.module)] = result = copy.deepcopy(twin, memo)
        return result

    def replicate(self) -> nn.Module:
        raise GradwireError(
            f"nn.DataParallel cannot replicate a {type(self.module).__name__} that gradwire is "
            "attached to: the replicas would run without it. Use DistributedDataParallel."
        )


def overlay(module: nn.Module, name: str, value: Any) -> None:
    """Set an instance attribute that `copy.deepcopy` and `torch.save` do not see."""
    layer = vars(module).get("__getstate__")
    if not isinstance(layer, _Overlay):
        layer = _Overlay(module)
        layer.put("__getstate__", layer)
        layer.put(REPLICATE, layer.replicate)
        if hasattr(type(module), "__deepcopy__"):
            layer.put("__deepcopy__", layer.deepcopy)
    layer.put(name, value)


def lift(module: nn.Module, name: str) -> None:
    """Undo `overlay`. With the last attribute gone, the module's `__dict__` is as it was."""
    layer = vars(module)["__getstate__"]
    layer.strip(vars(module), name)
    del layer.attributes[name]
    if layer.attributes.keys() <= {"__getstate__", "__deepcopy__", REPLICATE}:
        for own in layer.attributes:
            layer.strip(vars(module), own)
        layer.attributes.clear()
