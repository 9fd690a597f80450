# SHIM
# ruff: noqa
from gradwire.torch_compat.checkpoint import ApplyCheckpoint as Apply
from gradwire.torch_compat.checkpoint import AroundCheckpoint as Around
from gradwire.core.checkpointing import around_reentrant_checkpoints as surround

__all__ = ["Apply", "Around", "surround"]
