"""A block in which routed parameters learn as if there were no router."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from gradwire.core.open_batches import OPEN
from gradwire.core.open_batches import Identity as Step
from gradwire.core.private.dispatch import running_function
from gradwire.routing.follow.rows import replaced, tensors_in
from gradwire.routing.gates import Leaf
from gradwire.routing.scope import Scope
from gradwire.routing.setting import Setting
from gradwire.routing.side import Tie

_ON_THE_PARAMETER = ("register_hook", "retain_grad", "set.data")


class Unrouted(Scope):
    """Sends each use of a routed parameter through its gate, whole."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, setting.gates)
        self.setting = setting

    def twin(self) -> Self:
        return type(self)(self.setting)

    def _gated(self, tensor: Tensor) -> Tensor:
        leaf = getattr(tensor, self.key, None)
        if not isinstance(leaf, Leaf) or leaf.target is None or not tensor.requires_grad:
            return tensor
        alias: Tensor = Tie.apply(tensor.detach(), leaf.target, True)
        return alias

    def handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tags = [getattr(t, self.key, None) for t in tensors_in(args, kwargs)]
        leaves = [tag for tag in tags if isinstance(tag, Leaf)]
        if leaves and torch.is_grad_enabled() and name not in _ON_THE_PARAMETER:
            args, kwargs = replaced((args, kwargs), self._gated)
        elif leaves and not torch.compiler.is_dynamo_compiling() and running_function():
            self.setting.excused.update(leaf.shares for leaf in leaves)
        return func(*args, **kwargs)

    def apply_identity(self, tensors: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        was, self.paused = self.paused, True
        try:
            return step([t if was else self._gated(t) for t in tensors], True)
        finally:
            self.paused = was


@contextmanager
def unrouted(setting: Setting) -> Iterator[None]:
    """Open the block, setting aside a batch of the same router that is open around it."""
    setting.begin_block()
    with ExitStack() as stack:
        for scope in OPEN.batches:
            if scope.owner is setting:
                stack.enter_context(scope.pause())
        block = Unrouted(setting)
        block.open()
        stack.callback(block.close)
        yield
