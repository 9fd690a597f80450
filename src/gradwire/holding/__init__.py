"""Keep entries still under any optimizer: `freeze`, `prune` and `ablate`."""

from gradwire.holding.hold import Hold, ablate, freeze, prune
from gradwire.holding.registry import held
from gradwire.holding.update_scaling import scale_updates

__all__ = ["Hold", "ablate", "freeze", "held", "prune", "scale_updates"]
