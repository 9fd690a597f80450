"""The `gradwire` command."""

from gradwire.cli.command import main

__all__ = ["main"]
