"""From what the user gave as a rule to the function that runs in backward."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradwire import rules
from gradwire.core.errors import GradwireWarning, RuleError
from gradwire.core.private.compiler import constant
from gradwire.core.private.scaling import start_scaler
from gradwire.edges.backward import apply_rules
from gradwire.edges.labels import Label, Place, where
from gradwire.edges.nests import Key
from gradwire.edges.nodes import Back
from gradwire.rules import BuiltinRule


class Site:
    """One edge of one call, as `at_forward` shows it.

    Attributes:
        key: The path to the argument, output or parameter: `(0,)`, `("mask",)`, `("weight",)`,
            or `()` for an output that is one tensor.
    """

    def __init__(self, label: Label, key: Key, value: Tensor) -> None:
        self._label, self.key, self._value, self._copied = label, key, value, False

    @property
    def value(self) -> Tensor:
        """A detached copy of the tensor, which later in-place ops leave as it is."""
        return self._copy()

    def _copy(self) -> Tensor:
        if not self._copied:
            self._value, self._copied = self._value.detach().clone(), True
        return self._value

    @property
    def name(self) -> str:
        """The module's name in the model. Empty for `tap`."""
        return self._label.name

    @property
    def module(self) -> nn.Module | None:
        """The module. `None` for `tap`."""
        return self._label.module

    def __repr__(self) -> str:
        return f"Site(name={self.name!r}, key={self.key!r})"


class AtForward:
    """A rule that is made anew for each edge of each call. See `at_forward`."""

    def __init__(self, factory: Callable[[Site], "Rule | None"]) -> None:
        self.factory = factory


Rule: TypeAlias = Callable[[Tensor], Tensor] | AtForward | Sequence["Rule"]
"""A function `grad -> grad`, the result of `at_forward`, or a list of these, applied in order."""


def at_forward(factory: Callable[[Site], Rule | None]) -> AtForward:
    """Make a rule from `factory(site)`, which is called for each edge as the forward runs.

    The factory returns a rule, or `None` to leave that edge alone. A checkpoint's recomputation
    reuses its answer. Works as a decorator.
    """
    if not callable(factory) or isinstance(factory, BuiltinRule):
        raise RuleError(f"gw.at_forward needs a function site -> rule, got {factory!r}.")
    return AtForward(factory)


def _flatten(rule: Any, side: str) -> list[Any]:
    if isinstance(rule, (list, tuple)):
        return [step for item in rule for step in _flatten(item, side)]
    if isinstance(rule, (BuiltinRule, AtForward)):
        return [rule]
    if rule is rules.block or rule is rules.reverse or rule is rules.nan_to_num:
        return [rule()]
    if not callable(rule):
        raise RuleError(
            f"The {side} rule is a {type(rule).__name__}, not a function. Give a function "
            "grad -> grad, such as gw.rules.scale(0.5), or a list of them."
        )
    for maker in (rules.scale, rules.clamp, rules.clip_norm, rules.mask, rules.noise):
        if rule is maker:
            raise RuleError(f"gw.rules.{maker.__name__} makes a rule: call it with its arguments.")
    return [rule]


def check_scaler(scaler: Any) -> None:
    """Refuse anything but a `GradScaler` or `None`."""
    if scaler is None or torch.compiler.is_dynamo_compiling():
        return
    if not isinstance(scaler, torch.amp.GradScaler):
        raise RuleError(f"scaler= needs a torch.amp.GradScaler, got {type(scaler).__name__}.")
    start_scaler(scaler)


class Chain:
    """The rules of one side of one `rewrite` or `tap`."""

    def __init__(self, rule: Any, side: str, scaler: Any) -> None:
        self.steps, self.side, self.scaler = tuple(_flatten(rule, side)), side, scaler
        builtins = [step for step in self.steps if isinstance(step, BuiltinRule)]
        self.refillable = [rule for rule in builtins if rule.has_tensors]
        self.per_call = bool(self.refillable) or any(isinstance(s, AtForward) for s in self.steps)
        """Whether each call's rules hold something of their own."""
        self.constant = not self.per_call and (
            scaler is not None or not any(rule.depends_on_scale for rule in builtins)
        )
        """Whether `bind` does the same for every call."""

    def bind(self, place: Place, value: Tensor) -> Back | None:
        """Settle the rules for one edge of the forward that is running."""
        steps: list[Any] = []
        self._resolve(self.steps, place, value, steps)
        return functools.partial(apply_rules, steps, self.scaler, place) if steps else None

    def _resolve(self, given: Sequence[Any], place: Place, value: Tensor, steps: list[Any]) -> None:
        for step in given:
            if isinstance(step, BuiltinRule):
                if step.depends_on_scale and self.scaler is None and _is_fp16(value):
                    _warn_of_scale(step.name, self.side)
                steps.append(step.bound())
            elif not isinstance(step, AtForward):
                steps.append(step)
            elif (made := _ask(step, place, value)) is not None:
                if not isinstance(made, (list, tuple, AtForward)) and not callable(made):
                    raise RuleError(
                        f"The at_forward factory for {where(place)} returned a "
                        f"{type(made).__name__}. Return a rule, such as gw.rules.mask(m), or None."
                    )
                self._resolve(_flatten(made, self.side), place, value, steps)


def _ask(step: AtForward, place: Place, value: Tensor) -> Any:
    label, _, key = place
    if torch.compiler.is_dynamo_compiling():
        return step.factory(Site(label, key, value))
    site = Site(label, key, value)
    kept = weakref.ref(site)
    try:
        with torch.no_grad():
            made = step.factory(site)
    except Exception as error:
        raise RuleError(
            f"The at_forward factory for {where(place)} raised {error!r}. It is called as "
            "factory(site), and returns a rule or None."
        ) from error
    del site
    if (still := kept()) is not None:  # it may be read in backward, after any in-place op
        still._copy()
    return made


def _is_fp16(value: Tensor) -> bool:
    device = value.device.type
    return value.dtype == torch.float16 or (
        device != "meta"
        and torch.is_autocast_enabled(device)
        and torch.get_autocast_dtype(device) == torch.float16
    )


@constant
def _warn_of_scale(rule: str, side: str) -> None:
    warnings.warn(
        f"gw.rules.{rule} is a {side} rule in a float16 pass with no scaler=. Under a GradScaler "
        "it sees scaled gradients and may hide an overflow. Pass scaler=your_scaler; if you use "
        "none, pass scaler=torch.amp.GradScaler(enabled=False).",
        GradwireWarning,
        stacklevel=2,
    )
