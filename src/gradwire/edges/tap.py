"""One edge, in the user's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RuleError
from gradwire.edges.boundary import onto
from gradwire.edges.chain import Chain, Rule, check_scaler
from gradwire.edges.labels import TAP
from gradwire.edges.nests import Key
from gradwire.edges.nodes import Back, edge
from gradwire.edges.ruling import UntilBackward
from gradwire.edges.station import Run, replayed
from gradwire.edges.visit import Visit, is_differentiable, needs_gradient

_PLACE = (TAP, "tap", ())


def tap(tensor: Tensor, rule: Rule, *, scaler: torch.amp.GradScaler | None = None) -> Tensor:
    """Return a tensor with the same values, whose gradient goes through `rule` on its way back.

    Other uses of `tensor` are not affected. The result shares its memory, as a view does.

    Args:
        tensor: Any tensor. One that needs no gradient is returned as it is.
        rule: A function `grad -> grad`, a list of them, or the result of `gw.at_forward`.
        scaler: Your `GradScaler`, for the rule to see unscaled gradients.

    Raises:
        RuleError: As for `gw.rewrite`.
    """
    if not isinstance(tensor, Tensor):
        raise RuleError(
            f"gw.tap takes a tensor first, got {type(tensor).__name__}. For a module, use "
            "gw.rewrite."
        )
    check_scaler(scaler)
    chain = Chain(rule, "tap", scaler)
    wanted = torch.is_grad_enabled() and needs_gradient(tensor)
    if torch.compiler.is_dynamo_compiling():
        back = chain.bind(_PLACE, tensor) if wanted else None
    else:

        def decide(run: Run) -> Back | None:
            early = run is Run.EARLY and is_differentiable(tensor)
            back = chain.bind(_PLACE, tensor) if wanted or early else None
            return back if back is None or not chain.per_call else UntilBackward(back, _PLACE)

        back = replayed(tap, decide)
    if back is None or not wanted:
        return tensor
    tapped: Tensor = onto(_Tap(back), tensor)
    return tapped


class _Tap(Visit):
    label = TAP

    def __init__(self, back: Back) -> None:
        self.back = back

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        return [edge(tensors[0], self.back)]
