"""Find out what a tensor without a tag is. Most are constants, but not all."""

import functools
from collections.abc import Callable
from enum import Enum, auto

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.torch_compat.autograd import node_number
from gradwire.tracking.state import BatchState, TrackedModel
from gradwire.tracking.tags import ExampleTag, lost


class NodeRole(Enum):
    """What an autograd node is to the batch."""

    OTHER = auto()
    PARAMETER_USE = auto()
    """It takes the gradient of an op in which a tracked parameter met examples."""
    SELF_CHECKING = auto()
    """It raises an error of its own if a gradient arrives, so the search stops there."""


class UntrackedGraph:
    """Tells a constant from the result of code that no mode sees, such as TorchScript or `vmap`.

    The autograd graph of such a result leads back to a use of a tracked parameter in this batch.
    """

    def __init__(self, batch: BatchState, role_of: Callable[[Node], NodeRole]) -> None:
        self._batch, self._role_of = batch, role_of
        self._leads_to_use: dict[Node, bool] = {}

    def tag_of(self, root: Node) -> ExampleTag | None:
        """Return the tag of lost examples if a tracked parameter's gradient passes `root`."""
        if not self._search(root):
            return None
        name = root.name().rpartition("::")[2].rstrip("0123456789").removesuffix("Backward")
        return lost(f"code ending in {name}", True)

    def _search(self, root: Node) -> bool:
        # Depth first. Every answer is kept, so that all of a batch's searches are linear together.
        known, path = self._leads_to_use, [root]
        while path:
            node = path[-1]
            if node not in known:
                answer = self._own_answer(node)
                if answer is None:
                    earlier = [n for n, _ in node.next_functions if n is not None]
                    answer = any(known.get(n) for n in earlier)
                    unvisited = next((n for n in earlier if n not in known), None)
                    if not answer and unvisited is not None:
                        path.append(unvisited)
                        continue
                known[node] = answer
            path.pop()
        return known[root]

    def _own_answer(self, node: Node) -> bool | None:
        """Answer for a node without looking behind it, if that is possible."""
        if node_number(node) < self._batch.first_node:
            return False
        if (role := self._role_of(node)) is not NodeRole.OTHER:
            return role is NodeRole.PARAMETER_USE
        name = node.name()
        compiled = name == "CompiledFunctionBackward" and self._batch.has_compiled_uses
        return True if compiled or name == "CheckpointFunctionBackward" else None  # opaque nodes

    def clear(self) -> None:
        """Let go of the graph."""
        self._leads_to_use.clear()


class SharedTensors:
    """The tensors known to hold no examples: parameters, buffers, ranges, and what they make.

    Code that calls a model's parts one by one may pass such a tensor as a first input, as in
    `self.positions(torch.arange(length))`. It must not be taken for the examples. They are learnt
    from the ops that run between those calls.
    """

    def __init__(self, model: TrackedModel) -> None:
        self._model = model

    @functools.cached_property
    def _known(self) -> WeakIdKeyDictionary:
        buffers = [b for own in self._model.buffers for b in own.values() if b is not None]
        return WeakIdKeyDictionary(dict.fromkeys(buffers))

    def __contains__(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return any(tensor is own for own in self._model.module.parameters())
        return tensor in self._known

    def add_result(self, result: Tensor, operands: list[Tensor], is_random: bool) -> None:
        """Take in the result of an op on untagged operands."""
        if not is_random and all(operand in self for operand in operands):
            self._known[result] = None
        else:  # as when examples are copied into a buffer
            self._known.pop(result, None)
