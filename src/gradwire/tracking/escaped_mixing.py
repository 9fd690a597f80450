"""Refuse mixing that comes after the last tracked parameter, where no use would notice it.

A tensor that the model returns is refused at once. One that leaves in another way, inside an object
or as an attribute, may never be used. It is refused if a gradient comes back to it.
"""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradwire.core.containers import is_opaque, items_of
from gradwire.core.errors import RoutingError
from gradwire.tracking.state import BatchState
from gradwire.tracking.tags import MIXED, UNKNOWN, Fault
from gradwire.tracking.tracker import ExampleTracker

_EXCUSED = "gradwire.excused"
_DEEPEST = 6  # levels of containers and objects: enough for a distribution made of others


def check_output(tracker: ExampleTracker, output: Tensor) -> None:
    """Refuse a returned tensor whose examples were mixed or lost."""
    tag, batch = tracker.tag_of(output), tracker.batch
    if tag is None or tag.fault is None or not tag.reaches_parameter or batch.model.allow_mixing:
        return
    # A reduction that cannot pass for one row an example is a loss, which is not inspected.
    is_loss = output.numel() == 1 or batch.sizes.examples() not in output.shape
    is_harmful = tag.fault.reaches_parameter or (tag.examples is None and not is_loss)
    if is_harmful and not tracker.tolerates(output, tag.fault):
        raise RoutingError(_refusal(batch, tag.fault))


def check_objects(tracker: ExampleTracker, output: Any) -> None:
    """Refuse mixing inside returned objects at once. A compiled graph cannot wait for gradients."""
    for tensor in tensors_in_objects(output):
        if (fault := _fault_of(tracker, tensor)) is not None and fault.kind != UNKNOWN:
            raise RoutingError(_refusal(tracker.batch, fault))


def refuse_gradients(tracker: ExampleTracker, tensors: Iterable[Tensor]) -> None:
    """Have those tensors whose examples were mixed or lost raise if they get a gradient."""
    for tensor in tensors:
        if tensor.requires_grad and (fault := _fault_of(tracker, tensor)) and tensor.grad_fn:
            _refuse_gradient(tensor.grad_fn, tensor.output_nr, _refusal(tracker.batch, fault))


def refuse_product_of_sums(
    tracker: ExampleTracker, op: str, operands: list[Tensor], product: Tensor
) -> None:
    """Have a product of two sums over the examples raise if it gets a gradient.

    A mixture's balancing loss is one. It has a term for each pair of examples, so weights on single
    examples cannot apply to it. A count that only normalises a loss is no such sum.
    """
    tagged = zip(operands, map(tracker.tag_of, operands), strict=True)
    tags = [(t, tag) for t, tag in tagged if tag is not None and tag.examples is None]
    sums = [tag for t, tag in tags if tag.reaches_parameter or t.numel() > 1]
    if len(sums) < 2 or not product.requires_grad or not any(t.reaches_parameter for t in sums):
        return
    fault = Fault(MIXED, f"a product of two sums over the examples, {tracker.locate(op)},", True)
    if tracker.allows_mixing() or tracker.tolerates(product, fault):
        return
    if torch.compiler.is_dynamo_compiling() or product.grad_fn is None:
        raise RoutingError(_refusal(tracker.batch, fault))
    _refuse_gradient(product.grad_fn, product.output_nr, _refusal(tracker.batch, fault))


def _refuse_gradient(node: Node, output_nr: int, refusal: str) -> None:
    metadata: Any = node.metadata  # a hook that referred to its own node would never be freed

    def hook(grads: Sequence[Tensor | None]) -> None:
        grad = grads[output_nr]
        # Compiled graphs and checkpoints send zeros for "nothing".
        if _EXCUSED not in metadata and grad is not None and grad.ne(0).any():
            raise RoutingError(refusal)

    node.register_prehook(hook)


def excuse(root: Node) -> None:
    """Accept whatever happened before a node: the user has stated its result's examples."""
    pending: list[Any] = [root]
    while pending:
        if not is_excused(node := pending.pop()) and node.next_functions:
            node.metadata[_EXCUSED] = True
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]


def is_excused(node: Any) -> bool:
    """Whether `excuse` has reached a node."""
    return _EXCUSED in node.metadata


def tensors_in_objects(value: Any, depth: int = 0, in_object: bool = False) -> list[Tensor]:
    """List the tensors that a value holds in the attributes of ordinary objects."""
    if isinstance(value, Tensor):
        return [value] if in_object else []
    if depth == _DEEPEST or isinstance(value, (nn.Module, ModuleType, type)):
        return []
    items = items_of(value)
    if items is None and is_opaque(value):
        items, in_object = list(vars(value).items()), True
    return [t for _, item in items or () for t in tensors_in_objects(item, depth + 1, in_object)]


def _fault_of(tracker: ExampleTracker, tensor: Tensor) -> Fault | None:
    tag = None if tracker.batch.model.allow_mixing else tracker.tag_of(tensor)
    fault = None if tag is None else tag.fault
    is_harmful = fault is not None and fault.reaches_parameter
    return fault if is_harmful and not tracker.tolerates(tensor, fault) else None


def _refusal(batch: BatchState, fault: Fault) -> str:
    name = batch.model.a_parameter
    such_as = "" if name is None else f", such as {name!r},"
    return (
        f"The routed parameters{such_as} cannot be taught example by example: after them, "
        f"{fault}. {batch.advice(fault)}"
    )
