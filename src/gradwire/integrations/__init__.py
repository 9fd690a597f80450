"""Routing, probing, watching and saved holds under a trainer.

Import `gradwire.integrations.transformers` or `gradwire.integrations.lightning`; each needs the
extra of its name.
"""

from gradwire.integrations.collating import with_columns

__all__ = ["with_columns"]
