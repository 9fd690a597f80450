# SHIM
# ruff: noqa
from gradwire.core.guarded_step import GuardedStep as Step
from gradwire.core.guarded_step import entry_state as entry_state

__all__ = ["Step", "entry_state"]
