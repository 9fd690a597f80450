"""Change what goes into a reentrant checkpoint and what comes out of it."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

Apply = Callable[[Callable[..., Any], tuple[Any, ...]], Any]
"""`apply(function, args)` runs `function(*args)` as a reentrant checkpoint."""
Around = Callable[[Apply, Callable[..., Any], tuple[Any, ...]], Any]

_arounds: list[Around] = []


def _plain(preserve: bool, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return super(CheckpointFunction, CheckpointFunction).apply(function, preserve, *args)


def _apply(function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
    return _arounds[-1](functools.partial(_plain, preserve), function, args)


def surround(around: Around) -> Callable[[], None]:
    """Have each checkpoint call the latest `around(apply, function, args)`. Return the undo."""

    def undo() -> None:
        _arounds.remove(around)
        if not _arounds:
            del CheckpointFunction.apply

    _arounds.append(around)
    CheckpointFunction.apply = staticmethod(_apply)
    return undo
