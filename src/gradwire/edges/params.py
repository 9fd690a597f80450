"""The `params` side: an edge on each parameter, for the length of one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import OPEN
from gradwire.core.private.aliasing import (
    memory_of,
    next_node_number,
    pass_for_parameter,
    unobserved,
)
from gradwire.edges.labels import Label
from gradwire.edges.lens import Frame, call_through, real_tensors
from gradwire.edges.nests import Key, find, find_in_call, index_of
from gradwire.edges.nodes import Back, edge, is_copying, nodes_since
from gradwire.edges.visit import needs_gradient


class ParameterEdges(Frame):
    """`back_for(key, parameter)` gives each edge's backward, or `None` for no edge."""

    def __init__(
        self,
        module: nn.Module,
        label: Label,
        back_for: Callable[[Key, Tensor], Back | None],
        early: bool = False,
    ) -> None:
        super().__init__(module)
        self.label, self.back_for, self.early = label, back_for, early
        self.sources: list[Tensor] = []
        self.aliases: list[Tensor] = []
        self.addresses: list[int] = []
        self.positions: dict[int, int] = {}
        self.users: dict[int, object] | None = {}
        self.read: set[Key] = set()

    def stand_in(self, key: Key, tensor: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            at = index_of(tensor, self.sources)
            return self.aliases[at] if at >= 0 else self._make(key, tensor)
        self.read.add(key)
        recording = torch.is_grad_enabled()
        if not needs_gradient(tensor) or not (recording or self.early or self.segment):
            return tensor
        user = self.segment
        if self.users is not None and self.users.setdefault(id(tensor), user) is not user:
            raise GradwireError(
                f"One call of {self.label} uses parameter {'.'.join(key)!r} both in a reentrant "
                "checkpoint and elsewhere, so its gradient never exists as a whole for a rule to "
                "see. Use use_reentrant=False."
            )
        at = self.positions.get(id(tensor), -1)
        if at < 0:
            at = self.positions[id(tensor)] = len(self.sources)
            self._make(key, tensor)
            self.addresses.append(_address(tensor))
        self._follow_data(at)
        return self.aliases[at]

    def _make(self, key: Key, tensor: Tensor) -> Tensor:
        back = self.back_for(key, tensor) if needs_gradient(tensor) else None
        alias = tensor if back is None or not torch.is_grad_enabled() else edge(tensor, back)
        if alias is not tensor and not is_copying():
            pass_for_parameter(alias)
        self.sources.append(tensor)
        self.aliases.append(alias)
        return alias

    def _follow_data(self, at: int) -> None:
        """Keep both on one memory when the forward does `self.weight.data = ...`."""
        source, alias = self.sources[at], self.aliases[at]
        if _address(source) != _address(alias):
            stayed = _address(source) == self.addresses[at]
            moved, other = (alias, source) if stayed else (source, alias)
            with unobserved():
                other.data = moved.data
            self.addresses[at] = _address(source)

    def forget(self) -> None:
        for at in range(len(self.addresses)):
            self._follow_data(at)
        self.sources, self.aliases, self.addresses, self.positions = [], [], [], {}
        self.users = None

    def around(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `proceed` with the edges on, and refuse a use of a parameter that missed them."""
        if is_copying() or not torch.is_grad_enabled():
            return call_through(self, proceed, args, kwargs)
        start, sources, aliases = next_node_number(), self.sources, self.aliases
        output = call_through(self, proceed, args, kwargs)
        exempt = {id(s) for s, a in zip(sources, aliases, strict=True) if s is a}
        self._check(output, start, exempt | {id(t) for t in find_in_call(args, kwargs)[1]})
        return output

    def _check(self, output: Any, start: int, exempt: set[int]) -> None:
        keys: dict[int, Key] = {}
        for owner, path in self.owners.items():
            for name, parameter in real_tensors(owner).items():
                if parameter is None or id(parameter) in exempt:
                    continue
                keys.setdefault(id(parameter), (*path, name))
                computed = vars(owner).get(name.rpartition("_")[0])
                is_computed = isinstance(computed, Tensor) and computed.requires_grad
                if is_computed and parameter.requires_grad and (*path, name) not in self.read:
                    raise self._missed(
                        (*path, name),
                        "before its forward starts, in a hook",
                        "Use torch.nn.utils.parametrizations, or put the rule on the parent module",
                    )
        for node in nodes_since([t.grad_fn for t in find(output)[1]], start):
            if hasattr(node, "back") or (OPEN.batches and isinstance(node, BackwardCFunction)):
                continue  # our edge, or routing's
            for behind, _ in node.next_functions:
                if (key := keys.get(id(getattr(behind, "variable", None)))) is not None:
                    raise self._missed(
                        key,
                        "through a reference kept elsewhere",
                        "Read it from its module in the forward, as in self.weight",
                    )

    def _missed(self, key: Key, how: str, fix: str) -> GradwireError:
        return GradwireError(
            f"{self.label} uses parameter {'.'.join(key)!r} {how}, where a params rule cannot "
            f"reach it. {fix}."
        )


def _address(tensor: Tensor) -> int:
    return 0 if is_copying() else memory_of(tensor)
