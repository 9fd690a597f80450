"""Refuse a layer that is called after a probe's batch, on what that batch has computed.

Its gradient would pass for a plain forward's: it would be in no figure, and never be clipped.
"""

from typing import Any

import torch

from gradwire.core.containers import find_tensors_in_call
from gradwire.core.errors import RoutingError
from gradwire.parameter_uses.nodes import UseNode
from gradwire.torch_compat.autograd import is_node_of
from gradwire.tracking.state import TrackedModel


def check_plain_call(model: TrackedModel, label: str, args: Any, kwargs: Any) -> None:
    """Search the graph behind a call's inputs. Each node is visited once, by whichever call."""
    if torch.compiler.is_dynamo_compiling():
        return
    key, seen = ("gradwire.is_plain", id(model)), set()
    pending: list[Any] = [tensor.grad_fn for tensor in find_tensors_in_call(args, kwargs)[1]]
    while pending:
        node = pending.pop()
        if node is None or node in seen or not node.next_functions or key in node.metadata:
            continue
        if is_node_of(node, UseNode) and node.reduction.batch.model is model:
            raise RoutingError(
                f"{label} is called outside probe.batch(...), on a result from inside it, so its "
                "gradient would not be measured. Call it inside the block, or detach that result."
            )
        seen.add(node)
        pending += [behind for behind, _ in node.next_functions]
    for node in seen:
        node.metadata[key] = True
