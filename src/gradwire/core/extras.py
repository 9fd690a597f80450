"""Optional dependencies, loaded on first use."""

import importlib
from types import ModuleType

from gradwire.core.errors import GradwireError


class MissingExtraError(GradwireError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra of gradwire that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). Install gradwire with "
            f'its {extra!r} extra: pip install ".[{extra}]" in a clone of gradwire.'
        ) from error
