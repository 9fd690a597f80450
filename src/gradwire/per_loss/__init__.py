"""A loss for each region: one backward for each loss, and one delivery to `.grad`."""

from gradwire.per_loss.backward import backward

__all__ = ["backward"]
