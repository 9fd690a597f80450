"""Routing: which examples or tokens teach which parameters, in one backward pass."""

from gradwire.routing.attachment import routed
from gradwire.routing.batch import Batch
from gradwire.routing.isolate import Split, isolate
from gradwire.routing.marks import mark_examples
from gradwire.routing.router import Router, route
from gradwire.routing.summary import Summary
from gradwire.routing.weights import per_token

__all__ = [
    "Batch",
    "Router",
    "Split",
    "Summary",
    "isolate",
    "mark_examples",
    "per_token",
    "route",
    "routed",
]
