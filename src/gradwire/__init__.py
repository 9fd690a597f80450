"""Control the backward pass of a PyTorch model without editing or wrapping it."""

from gradwire.core.errors import (
    GradwireError,
    GradwireWarning,
    RoutingError,
    RuleError,
    SelectionError,
)
from gradwire.core.handles import Handle
from gradwire.holding import Hold, ablate, freeze, prune
from gradwire.selection import (
    REST,
    AttentionLayout,
    MLPLayout,
    complement,
    entries,
    heads,
    hidden_units,
    in_features,
    out_features,
    register_layout,
    select,
)
from gradwire.watching import Finding, Report, Watcher, watch

__all__ = [
    "REST",
    "AttentionLayout",
    "Finding",
    "GradwireError",
    "GradwireWarning",
    "Handle",
    "Hold",
    "MLPLayout",
    "Report",
    "RoutingError",
    "RuleError",
    "SelectionError",
    "Watcher",
    "ablate",
    "complement",
    "entries",
    "freeze",
    "heads",
    "hidden_units",
    "in_features",
    "out_features",
    "prune",
    "register_layout",
    "select",
    "watch",
]
