"""The public names of `gradwire.rewriting` and `gradwire.capturing`."""

import sys
from types import ModuleType

from gradwire.capturing.capture import Capture, capture
from gradwire.capturing.record import Record, RecordedGradients
from gradwire.module_io.call_handler import ModuleLabel
from gradwire.module_io.ops.sites import op
from gradwire.rewriting.at_forward import AtForward, Site, at_forward
from gradwire.rewriting.backward_rule import RuleCall
from gradwire.rewriting.full_backward_hooks import (
    register_full_backward_hook,
    register_full_backward_pre_hook,
)
from gradwire.rewriting.rewrite import rewrite, rewritten
from gradwire.rewriting.straight_through import straight_through
from gradwire.rewriting.tap import tap

__all__ = [
    "Capture",
    "Record",
    "RuleCall",
    "Site",
    "at_forward",
    "capture",
    "op",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "rewrite",
    "rewritten",
    "straight_through",
    "tap",
]


def _add_module(name: str, **classes: type) -> None:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(classes)


# Pickles from the first release name these modules.
_add_module("record", Record=Record, Gradients=RecordedGradients)
_add_module("chain", Site=Site, AtForward=AtForward)
_add_module("labels", Label=ModuleLabel)
