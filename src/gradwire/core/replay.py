# SHIM
# ruff: noqa
from gradwire.core.checkpointing import on_checkpoint as carry
from gradwire.core.checkpointing import CheckpointState as Segment
from gradwire.core.checkpointing import SaveState as Carrier

__all__ = ["carry", "Segment", "Carrier"]
