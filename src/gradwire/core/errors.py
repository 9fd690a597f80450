"""The errors and the warning that gradwire raises."""

from collections.abc import Iterable


class GradwireError(RuntimeError):
    """Base of every gradwire error. The message names the place, the cause and the fix."""


class SelectionError(GradwireError):
    """A `where` or a region does not describe anything in the model."""


class RuleError(GradwireError):
    """A gradient rule raised, or returned something that is not a gradient."""


class RoutingError(GradwireError):
    """A gradient cannot be routed exactly."""


class GradwireWarning(UserWarning):
    """Something was attached but had no effect, or may not mean what was intended."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the known names nearest to a mistyped one, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(name, [k for k in known if k], n=3, cutoff=0.3)
    return f" Nearest: {', '.join(map(repr, nearest))}." if nearest else ""
