"""Answer `torch.autograd.grad` for a derived tensor, such as a position table.

The tensor that the model holds is in no graph but its own, since ops use its copies. Each copy gets
one region's share of the gradient. So a second backward, without weights, finds the whole.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradwire.core.errors import RoutingError
from gradwire.parameter_uses.derived.copies import GradientTrap
from gradwire.parameter_uses.nodes import UseNode
from gradwire.torch_compat.autograd import EngineCall, around_engine_calls, is_node_of
from gradwire.torch_compat.patching import Undo
from gradwire.torch_compat.registry import Registry

_attachments: Registry[object] = Registry(lambda: around_engine_calls(_run))


def allow_derived_inputs(owner: object) -> Undo:
    """Let derived tensors be the inputs of a backward, until the undo or the end of `owner`."""
    return _attachments.add(_run, owner)


def _run(call: EngineCall) -> Sequence[Tensor | None]:
    traps = {n: trap for n, value in enumerate(call.inputs) if (trap := _trap_of(value))}
    if not traps:
        return call.run()
    name = next(iter(traps.values())).record.source.name
    if call.accumulates or any(trap is not call.inputs[n].grad_fn for n, trap in traps.items()):
        raise RoutingError(
            f"This backward asks for the gradient of a tensor computed from parameter {name!r} "
            "alone, in a way that routing cannot answer. Call retain_grad() on that tensor in the "
            "forward, and run a plain backward."
        )
    others = [value for n, value in enumerate(call.inputs) if n not in traps]
    copies = [GradientEdge(*trap.next_functions[-1]) for trap in traps.values()]
    with ExitStack() as stack:
        for reduction in {trap.reduction for trap in traps.values()}:
            stack.enter_context(reduction.plain_sum())
        retains = call.retains_graph or bool(others)
        whole = iter(call._replace(inputs=copies, retains_graph=retains).run())
    rest = iter(call._replace(inputs=others).run() if others else ())
    return tuple(next(whole if n in traps else rest) for n in range(len(call.inputs)))


def _trap_of(value: object) -> Any:
    """Return the `GradientTrap` node of a derived tensor, or of the one that it is a view of."""
    node: Any = value.grad_fn if isinstance(value, Tensor) else None
    while node is not None and not is_node_of(node, UseNode):
        # Only a view or a copy can follow a trap: any other op would have read the copies.
        is_alias = len(node.next_functions) == 1 or "Copy" in node.name()
        node = node.next_functions[-1][0] if is_alias and node.next_functions else None
    return node if node is not None and isinstance(node.record, GradientTrap) else None
