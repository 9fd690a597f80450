"""A module's edges: rewrite, capture and hook the gradients that cross them."""

from gradwire.edges.station import rewritten

__all__ = ["rewritten"]
