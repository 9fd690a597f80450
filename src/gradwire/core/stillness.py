# SHIM
# ruff: noqa
from gradwire.core.optimizer_hooks import keep_still as keep_still
from gradwire.core.optimizer_hooks import guard_steps as guard
from gradwire.core.optimizer_hooks import between_steps as between_steps

__all__ = ["keep_still", "guard", "between_steps"]
