"""Attach rules to modules."""

import torch
from torch import nn

from gradwire.core.calls import Depth
from gradwire.core.errors import RuleError
from gradwire.core.handles import Handle
from gradwire.core.names import describe
from gradwire.module_io.attachment import Attachment
from gradwire.module_io.grad_scaler import prepare_scaler
from gradwire.rewriting.at_forward import Rule
from gradwire.rewriting.interceptor import ModuleRules, RuleInterceptor
from gradwire.rewriting.outputs_for_params.interceptor import (
    SIDE,
    OutputsForParamsInterceptor,
    check_is_layer,
)
from gradwire.rewriting.rule_chain import RuleChain
from gradwire.selection import select
from gradwire.selection.where import Where

# Rules run inside the full backward hooks. `outputs_for_params` may run a layer twice, so it is
# innermost.
_RULES_DEPTH, _OUTPUTS_FOR_PARAMS_DEPTH = Depth.RULES + 1, Depth.RULES + 2
_ON_PARAMETERS = ("params", SIDE)
_WHY_NO_GRADIENT = {
    "inputs": "no input needs one, or nothing differentiable is computed from it. To cross an op "
    "such as argmin, use gw.straight_through.",
    "outputs": "no output needs one. Is the model frozen, or the output an integer?",
    **dict.fromkeys(_ON_PARAMETERS, "its parameters are frozen or unused."),
}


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
    """Change the gradients at the inputs, outputs and parameters of the selected modules.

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
    chains = {s: RuleChain(rule, s, scaler) for s, rule in given.items() if rule is not None}
    if not chains:
        raise RuleError(
            "gw.rewrite got no rule. Give at least one of inputs=, outputs=, params= and "
            "outputs_for_params=."
        )
    selected = select(model, where)
    prepare_scaler(scaler)
    return _RewriteHandle(model, selected, chains)


class _RewriteHandle(Attachment):
    def __init__(
        self, model: nn.Module, selected: dict[str, nn.Module], chains: dict[str, RuleChain]
    ) -> None:
        owners = {n: m for n, m in selected.items() if next(m.parameters(), None) is not None}
        for side in _ON_PARAMETERS:
            if side in chains and not owners:
                raise RuleError(
                    f"The {side} rule has nothing to act on: no selected module, such as "
                    f"{next(iter(selected))!r}, has parameters. Select the layers that do."
                )
        for name, module in owners.items() if SIDE in chains else ():
            check_is_layer(name, module)
        super().__init__("rewrite", model, selected)
        self._unchecked, self._first = dict(chains), describe(*next(iter(selected.items())))
        with self._undo as undo:
            for name, module in selected.items():
                own = {s: c for s, c in chains.items() if name in owners or s not in _ON_PARAMETERS}
                rules = ModuleRules(name, module, own)
                if own.keys() - {SIDE}:
                    undo.callback(RuleInterceptor.add(name, module, _RULES_DEPTH, rules))
                if SIDE in own:
                    depth = _OUTPUTS_FOR_PARAMS_DEPTH
                    undo.callback(OutputsForParamsInterceptor.add(name, module, depth, rules))
                if own:
                    self._expect_call(rules)
            self._warn_if_backward_comes_first(model)
            self._undo = undo.pop_all()

    def _warn_of_no_effect(self, stacklevel: int) -> None:
        for side, chain in list(self._unchecked.items()):
            if chain.was_called and not self._unchecked.pop(side).is_reachable:
                message = f"has no gradient for its {side} rule, on {self._first} or elsewhere"
                self._warn(f"{message}: {_WHY_NO_GRADIENT[side]}", stacklevel + 1)


def rewritten(module: nn.Module) -> bool:
    """Whether a `rewrite` is attached to this very module."""
    interceptors = RuleInterceptor.of(module), OutputsForParamsInterceptor.of(module)
    return any(found is not None and found.active for found in interceptors)
