"""Control the backward pass of a PyTorch model without editing or wrapping it."""

from gradwire.core.errors import (
    GradwireError,
    GradwireWarning,
    RoutingError,
    RuleError,
    SelectionError,
)
from gradwire.core.handles import Handle

__all__ = [
    "GradwireError",
    "GradwireWarning",
    "Handle",
    "RoutingError",
    "RuleError",
    "SelectionError",
]
