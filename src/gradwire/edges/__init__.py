"""A module's edges: rewrite, capture and hook the gradients that cross them."""

from gradwire.edges.capture import Capture, capture
from gradwire.edges.chain import Site, at_forward
from gradwire.edges.hooks import register_full_backward_hook, register_full_backward_pre_hook
from gradwire.edges.record import Record
from gradwire.edges.rewrite import rewrite, rewritten
from gradwire.edges.tap import tap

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
