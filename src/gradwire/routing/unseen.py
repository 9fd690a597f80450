"""Tell a constant from the result of code that no mode sees, such as TorchScript or `vmap`."""

from typing import Any

from gradwire.core.private.dispatch import next_node_number, node_number
from gradwire.routing.follow.rows import UNKNOWN, Fault, Rows
from gradwire.routing.plan import Plan
from gradwire.routing.sites import TrapSite


class Unseen:
    """Searches the graph of an untagged tensor, back to where the batch began, for a routed use."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.start = plan, next_node_number()
        self.clean: set[Any] = set()

    def _may_hide_one(self, name: str) -> bool:
        compiled = self.plan.traced and name == "CompiledFunctionBackward"
        return compiled or name == "CheckpointFunctionBackward"

    def tag(self, root: Any) -> Rows | None:
        """Return the tag of lost examples if a routed gradient passes through `root`."""
        waiting, met = [root], {root}
        while waiting:
            node = waiting.pop()
            if node is None or node in self.clean or node_number(node) < self.start:
                continue
            routed = getattr(node, "plan", None) is self.plan
            if routed and type(node.site) is TrapSite:  # which speaks for itself
                continue
            if routed or self._may_hide_one(node.name()):
                name = root.name().rpartition("::")[2].rstrip("0123456789").removesuffix("Backward")
                return Rows(None, (), True, (), Fault(UNKNOWN, f"code ending in {name}", True))
            before = [other for other, _ in node.next_functions if other not in met]
            met.update(before)
            waiting += before
        self.clean |= met
        return None
