"""How a step that changes only gradients stays compatible with routing.

Routing follows tensors through ops, and keeps one stand-in per region for a tensor that is
computed from parameters alone. A step that it could not see into would lose both.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwire.core.local import LOCAL

Step = Callable[[Sequence[Tensor], bool], Sequence[Tensor]]
"""`step(tensors, whole)` returns tensors of the same values, with a new backward.

`whole` is true for the one call whose tensors will get the whole gradient. Routing may make
further calls, with `whole` false, on stand-ins that get one region's share: a rule applies to
those as well, while anything that only observes returns them as they are.
"""


def across(tensors: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
    """Return `step(tensors, True)`, in a way that routing can follow."""
    followers: tuple[Any, ...] = LOCAL.followers
    return _through(followers, tensors, step, True) if followers else step(tensors, True)


def _through(
    followers: tuple[Any, ...], tensors: Sequence[Tensor], step: Step, whole: bool
) -> Sequence[Tensor]:
    if not followers:
        return step(tensors, whole)

    def rest(inner: Sequence[Tensor], inner_whole: bool) -> Sequence[Tensor]:
        return _through(followers[:-1], inner, step, whole and inner_whole)

    crossed: Sequence[Tensor] = followers[-1].across(tensors, rest)
    return crossed
