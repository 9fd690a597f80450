# SHIM
# ruff: noqa
from torch import nn
from gradwire.core.instance_attributes import _CLEANER, set_attribute


def overlay(module: nn.Module, name: str, value: object) -> None:
    set_attribute(module, name, value)


def lift(module: nn.Module, name: str) -> None:
    cleaner = vars(module)[_CLEANER]
    for patch in [p for p, n in cleaner.patches.items() if n == name]:
        cleaner.undo(patch)


__all__ = ["overlay", "lift"]
