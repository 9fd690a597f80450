"""Attach rules to modules."""

import torch
from torch import nn

from gradwire.core.calls import Depth
from gradwire.core.errors import RuleError
from gradwire.core.handles import Handle
from gradwire.edges.attachment import Attachment
from gradwire.edges.chain import Chain, Rule, check_scaler
from gradwire.edges.ruling import Rules, RuleStation
from gradwire.edges.split import SIDE, SplitStation, check_layer
from gradwire.selection import select
from gradwire.selection.where import Where


def rewrite(
    model: nn.Module,
    where: Where = "",
    *,
    inputs: Rule | None = None,
    outputs: Rule | None = None,
    params: Rule | None = None,
    outputs_for_params: Rule | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Handle:
    """Change the gradients at the edges of the selected modules.

    A rule is a function `grad -> grad`, such as those in `gw.rules`, or a list applied in order.
    It runs once for each call of a module and each tensor that needs a gradient. It binds to the
    forwards that run while it is attached; their backward may come later.

    Args:
        model: The model, which may be wrapped by DDP or `torch.compile`.
        where: Which modules, as in `gw.select`. By default the model itself.
        inputs: Gets the gradient that the module sends to each input, without what a skip
            connection adds.
        outputs: Gets the gradient that arrives at each output.
        params: Gets this call's contribution to the gradient of each of the module's parameters,
            its children's included.
        outputs_for_params: Gets each output's gradient as the layer's parameters will see it.
            Input gradients stay whole. For a layer, not a container.
        scaler: Your `GradScaler`. Rules then see unscaled gradients, and an overflow still
            reaches the scaler.

    Returns:
        A handle with `remove()`, which is also a context manager.

    Raises:
        SelectionError: If `where` matches nothing.
        RuleError: If a rule is not a function, or has nothing to act on. In backward, if one
            raises, or returns anything but a tensor of the gradient's shape.
    """
    given = {"inputs": inputs, "outputs": outputs, "params": params, SIDE: outputs_for_params}
    chains = {side: Chain(rule, side, scaler) for side, rule in given.items() if rule is not None}
    if not chains:
        raise RuleError(
            "gw.rewrite got no rule. Give at least one of inputs=, outputs=, params= and "
            "outputs_for_params=."
        )
    selected = select(model, where)
    check_scaler(scaler)
    return _Rewrite(model, selected, chains)


class _Rewrite(Attachment):
    def __init__(
        self, model: nn.Module, selected: dict[str, nn.Module], chains: dict[str, Chain]
    ) -> None:
        owners = {n: m for n, m in selected.items() if next(m.parameters(), None) is not None}
        for side in ("params", SIDE):
            if side in chains and not owners:
                raise RuleError(
                    f"The {side} rule has nothing to act on: no selected module, such as "
                    f"{next(iter(selected))!r}, has parameters. Select the layers that do."
                )
        for name, module in owners.items() if SIDE in chains else ():
            check_layer(name, module)
        super().__init__("rewrite", model, selected)
        with self._undo as undo:
            for name, module in selected.items():
                own = {s: c for s, c in chains.items() if name in owners or "params" not in s}
                entry = Rules(name, module, own)
                # Inside PyTorch-style hooks. The split is innermost: it may run the layer twice.
                if own.keys() - {SIDE}:
                    undo.callback(RuleStation.add(name, module, Depth.RULES + 1, entry))
                if SIDE in own:
                    undo.callback(SplitStation.add(name, module, Depth.RULES + 2, entry))
                if own:
                    self._expect(entry)
            self._arm(model)
            self._undo = undo.pop_all()


def rewritten(module: nn.Module) -> bool:
    """Whether a `rewrite` is attached to this very module."""
    stations = RuleStation.on(module), SplitStation.on(module)
    return any(station is not None and station.active for station in stations)
