"""A block in which routed parameters learn as if there were no router."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.autograd.open_batches import Identity
from gradwire.core.tensors.containers import map_op_tensors, op_tensors
from gradwire.engine.attachment import ModelAttachment
from gradwire.engine.mode import Args, Kwargs, OpHandler, mode_of
from gradwire.parameter_uses import nodes, traced_nodes
from gradwire.parameter_uses.gates import ParameterTag
from gradwire.parameter_uses.partition import Partition
from gradwire.torch_compat.autograd import running_function
from gradwire.tracking.op_rules.spec import Kind, OpSpec
from gradwire.tracking.state import ForwardState
from gradwire.tracking.tag_store import TagStore


class UnroutedHandler(OpHandler):
    """Sends the whole gradient of each use of a routed parameter through its gate.

    A custom Function's own backward cannot be sent there, so a parameter that one reads is added to
    `excused`. That is `None` under Dynamo, which traces into such functions.
    """

    def __init__(
        self,
        tags: TagStore,
        redirect: Callable[[Tensor, Tensor], Tensor],
        excused: set[Partition] | None,
    ) -> None:
        self._tags, self._redirect, self._excused = tags, redirect, excused

    def _through_gate(self, tensor: Tensor) -> Tensor:
        tag = self._tags.get(tensor)
        if not isinstance(tag, ParameterTag) or tag.target is None or not tensor.requires_grad:
            return tensor
        return self._redirect(tensor.detach(), tag.target)

    def run(self, op: OpSpec, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        tags = [self._tags.get(tensor) for tensor in op_tensors(args, kwargs)]
        routed = [tag.partition for tag in tags if isinstance(tag, ParameterTag)]
        if op.kind is Kind.LIKE:
            return func(*args, **kwargs)
        if routed and torch.is_grad_enabled() and op.kind not in (Kind.HOOK, Kind.SET_DATA):
            args, kwargs = map_op_tensors((args, kwargs), self._through_gate)
        elif routed and self._excused is not None and running_function():
            self._excused.update(routed)
        return func(*args, **kwargs)

    def apply_identity(self, tensors: Sequence[Tensor], identity: Identity) -> Sequence[Tensor]:
        return identity([self._through_gate(tensor) for tensor in tensors], True)


class _UnroutedFactory(NamedTuple):
    excused: set[Partition]

    def eager(self, tags: TagStore, forward: ForwardState) -> OpHandler:
        return UnroutedHandler(tags, nodes.redirect, self.excused)

    def traced(self, tags: TagStore, forward: ForwardState) -> OpHandler:
        return UnroutedHandler(tags, traced_nodes.redirect, None)


@contextmanager
def unrouted(*attachments: ModelAttachment) -> Iterator[None]:
    """Open the block. A batch of the same router that is open around it is paused meanwhile."""
    with ExitStack() as stack:
        for attachment in attachments:
            if (outer := mode_of(attachment)) is not None:
                stack.enter_context(outer.pause())
            stack.callback(attachment.open_mode(_UnroutedFactory(attachment.excused)).close)
        yield
