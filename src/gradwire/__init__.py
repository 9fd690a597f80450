"""Control the backward pass of a PyTorch model without editing or wrapping it."""

from importlib import import_module
from typing import TYPE_CHECKING

from gradwire.core.errors import (
    GradwireError,
    GradwireWarning,
    RoutingError,
    RuleError,
    SelectionError,
)
from gradwire.core.handles import Handle

__all__ = [
    "REST",
    "AttentionLayout",
    "Batch",
    "Capture",
    "Finding",
    "GradwireError",
    "GradwireWarning",
    "Handle",
    "Hold",
    "MLPLayout",
    "Probe",
    "ProbeBatch",
    "Record",
    "Report",
    "Router",
    "RoutingError",
    "RuleCall",
    "RuleError",
    "SelectionError",
    "Site",
    "Split",
    "Summary",
    "Watcher",
    "ablate",
    "at_forward",
    "backward",
    "capture",
    "complement",
    "cut",
    "entries",
    "experts",
    "freeze",
    "grow",
    "heads",
    "hidden_units",
    "in_features",
    "isolate",
    "load_region",
    "mark_examples",
    "masks",
    "op",
    "out_features",
    "per_example",
    "per_token",
    "prune",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "register_layout",
    "register_op",
    "rewrite",
    "route",
    "rules",
    "save_region",
    "scale_updates",
    "select",
    "straight_through",
    "tap",
    "top_entries",
    "watch",
]

if TYPE_CHECKING:
    # A function that has its module's name comes from there, or tools take it for the module.
    from gradwire import rules
    from gradwire.edges import (
        Capture,
        Record,
        RuleCall,
        Site,
        at_forward,
        capture,
        op,
        register_full_backward_hook,
        register_full_backward_pre_hook,
        rewrite,
        straight_through,
        tap,
    )
    from gradwire.example_gradients import Probe, ProbeBatch, per_example
    from gradwire.holding import Hold, ablate, freeze, prune, scale_updates
    from gradwire.per_loss.backward import backward
    from gradwire.region_files import load_region, save_region
    from gradwire.routing import (
        Batch,
        Router,
        Split,
        Summary,
        mark_examples,
        per_token,
        register_op,
        route,
    )
    from gradwire.routing.isolate import isolate
    from gradwire.selection import (
        REST,
        AttentionLayout,
        MLPLayout,
        complement,
        entries,
        experts,
        heads,
        hidden_units,
        in_features,
        masks,
        out_features,
        register_layout,
        select,
        top_entries,
    )
    from gradwire.surgery import cut, grow
    from gradwire.watching import Finding, Report, Watcher, watch

else:
    # Each name loads on first use, so that importing gradwire costs next to nothing.

    def __getattr__(name):
        if name == "rules":
            return import_module("gradwire.rules")
        if name in __all__:
            for part in (
                "selection",
                "holding",
                "edges",
                "routing",
                "per_loss",
                "example_gradients",
                "watching",
                "region_files",
                "surgery",
            ):
                package = import_module(f"gradwire.{part}")
                if name in package.__all__:
                    return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
