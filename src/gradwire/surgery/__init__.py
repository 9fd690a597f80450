"""Make a model's blocks wider or narrower."""

from gradwire.surgery.cutting import cut
from gradwire.surgery.growing import grow

__all__ = ["cut", "grow"]
