"""The public names of `gradwire.rewriting` and `gradwire.capturing`."""

from gradwire.capturing.capture import Capture, capture
from gradwire.capturing.record import Record
from gradwire.rewriting.at_forward import Site, at_forward
from gradwire.rewriting.full_backward_hooks import (
    register_full_backward_hook,
    register_full_backward_pre_hook,
)
from gradwire.rewriting.rewrite import rewrite, rewritten
from gradwire.rewriting.tap import tap

__all__ = [
    "Capture",
    "Record",
    "Site",
    "at_forward",
    "capture",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "rewrite",
    "rewritten",
    "tap",
]
