"""From a batch's forget and retain labels to the weights and the silence of `Router.batch`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.routing.user_weights import PerToken, to_host

GENERAL = "general"
"""The name of the region that has what the isolated ones leave."""

Routes = tuple[dict[str, Any], dict[str, Any]]
"""The weights and the silence flags, by region."""


class Labels:
    """A batch's labels, checked and on the host. Each has the shape `()`, `(B,)` or `(B, T)`.

    Attributes:
        examples: How many examples they are for, or `None` if each label is one value for all.
    """

    def __init__(self, forget: Mapping[str, Any], retain: Any, is_named: bool) -> None:
        """With `is_named`, messages say which region a forget label is for."""
        called = {name: f"forget[{name!r}]" if is_named else "forget" for name in forget}
        given = {called[name]: label for name, label in forget.items()}
        given |= {} if retain is None else {"retain": retain}
        flags = dict(zip(given, to_host({}, given, "The {} labels"), strict=True))
        self._forget = {name: flags[called[name]] for name in forget}
        self._retain = flags.get("retain")
        self._of = _one_input({k: v.of for k, v in given.items() if isinstance(v, PerToken)})
        self.examples = next((len(flag) for flag in flags.values() if flag.ndim), None)
        _check_shapes(flags)
        for name, flag in self._forget.items() if self._retain is not None else ():
            if (both := torch.atleast_1d(_all([flag, flags["retain"]]))).any():
                raise RoutingError(
                    f"Example {int(both.nonzero()[0, 0])} is labelled both {called[name]} and "
                    "retain. Give it one label, or neither so that it teaches everything."
                )

    def routes(self, drawn: Mapping[str, Tensor]) -> Routes:
        """Apply the table of `isolate_each`.

        `drawn` says, for each region, which examples compute with it though they are labelled for
        something else. A result has a token axis only if a label that it depends on has one, since
        weights for whole examples are cheaper, and apply to more models.
        """
        weights, silence = {}, {}
        retain = [] if self._retain is None else [self._retain]
        for name, is_drawn in drawn.items():
            # `elsewhere` flags what is labelled for other regions only, and `off` what is silenced.
            elsewhere = [flag for other, flag in self._forget.items() if other != name]
            if elsewhere and name in self._forget:
                elsewhere = [_all([_any(elsewhere), ~self._forget[name]])]
            off = []
            if elsewhere or retain:
                off = [_all([_any(elsewhere + retain), ~is_drawn])]
                silence[name] = self._marked(off[0])
            weights[name] = self._marked(~_any(elsewhere + off))
        weights[GENERAL] = self._marked(~_any(self._forget.values()))
        return weights, silence

    def _marked(self, flags: Tensor) -> Any:
        return PerToken(flags, self._of) if flags.ndim == 2 else flags


def _one_input(inputs: dict[str, Tensor | None]) -> Tensor | None:
    for (first, a), (second, b) in itertools.pairwise(inputs.items()):
        if a is not b:
            raise RoutingError(
                f"The {first} and {second} labels are per token of different inputs. Label just "
                "one."
            )
    return next(iter(inputs.values()), None)


def _check_shapes(flags: dict[str, Tensor]) -> None:
    for (first, a), (second, b) in itertools.combinations(flags.items(), 2):
        if any(m != n for m, n in zip(a.shape, b.shape, strict=False)):
            raise RoutingError(
                f"The {first} labels have shape {tuple(a.shape)} and the {second} labels "
                f"{tuple(b.shape)}. Give one of each for every example or token."
            )


def _fold(op: Callable[[Tensor, Tensor], Tensor], start: bool, given: Iterable[Tensor]) -> Tensor:
    flags = list(given)
    if any(flag.ndim == 2 for flag in flags):  # an example's flag goes for all of its tokens
        flags = [flag[:, None] if flag.ndim == 1 else flag for flag in flags]
    return functools.reduce(op, flags, torch.tensor(start, device="cpu"))


_any = functools.partial(_fold, torch.logical_or, False)
_all = functools.partial(_fold, torch.logical_and, True)
