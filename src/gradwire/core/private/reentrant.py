"""Change what goes into a reentrant checkpoint and what comes out of it."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

Apply = Callable[[Callable[..., Any], tuple[Any, ...]], Any]
"""`apply(function, args)` runs `function(*args)` as a reentrant checkpoint."""

_users: list[object] = []


def surround(
    around: Callable[[Apply, Callable[..., Any], tuple[Any, ...]], Any],
) -> Callable[[], None]:
    """Have each checkpoint call `around(apply, function, args)`, until the last undo."""

    def plain(preserve: bool, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return super(CheckpointFunction, CheckpointFunction).apply(function, preserve, *args)

    def apply(function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
        return around(functools.partial(plain, preserve), function, args)

    def undo() -> None:
        _users.remove(undo)
        if not _users:
            del CheckpointFunction.apply

    _users.append(undo)
    CheckpointFunction.apply = staticmethod(apply)
    return undo
