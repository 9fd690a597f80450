"""Run code around one method of one object, such as a trainer of any subclass."""

from collections.abc import Callable
from typing import Any


class _Around:
    def __init__(self, inner: Callable[..., Any], own: bool, around: Callable[..., Any]) -> None:
        self.inner, self.around = inner, around
        self.own = own
        """Whether `inner` was an attribute of the instance, and not its class's method."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs)


def surround(owner: object, method: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Make the method call `around(inner, *args, **kwargs)`. Return the undo, for any order."""
    state = vars(owner)
    state[method] = ours = _Around(getattr(owner, method), method in state, around)

    def undo() -> None:
        # If another library has wrapped it in turn, it must stay, and do nothing.
        ours.around = lambda inner, *args, **kwargs: inner(*args, **kwargs)
        outer = state.get(method)
        if outer is ours:
            del state[method]
            state.update({method: ours.inner} if ours.own else {})
        while isinstance(outer, _Around):
            if outer.inner is ours:
                outer.inner, outer.own = ours.inner, ours.own
            outer = outer.inner

    return undo
