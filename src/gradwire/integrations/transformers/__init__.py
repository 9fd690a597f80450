"""Attach routes, a watcher or a saved hold to a Hugging Face `Trainer` of any subclass."""

from gradwire.integrations.transformers.holding import checkpoint_hold
from gradwire.integrations.transformers.routing import route_trainer
from gradwire.integrations.transformers.watching import watch_trainer

__all__ = ["checkpoint_hold", "route_trainer", "watch_trainer"]
