"""Find an MLP's layout by tracing its `forward` with `torch.fx`, when names do not show it."""

import copy
import operator

from torch import fx, nn

from gradwire.core.names import named_modules, unwrap
from gradwire.selection.features import is_norm, is_projection
from gradwire.selection.layouts import MLPLayout
from gradwire.torch_compat.modules import own_children

# Ops that keep each unit at its index, by lower-case name without underscores.
_UNITWISE = frozenset(
    """abs add alphadropout celu clamp clip clone contiguous div dropout dropout1d dropout2d
    dropout3d elu erf exp float gelu hardshrink hardsigmoid hardswish hardtanh iadd identity imul
    leakyrelu logsigmoid mish mul neg pow prelu relu relu6 rrelu selu sigmoid silu sin softplus
    softshrink softsign square sub tanh tanhshrink threshold to truediv""".split()  # noqa: SIM905
)
# Ops that rule out a layout found by names. Other unknown ones, such as reshapes, do not.
_ACROSS_UNITS = frozenset(
    "cat channelshuffle chunk concat flip glu roll split stack tensorsplit unbind".split()  # noqa: SIM905
)


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_projection(m) or is_norm(m) or super().is_leaf_module(m, module_qualified_name)


def copy_without_hooks(module: nn.Module) -> nn.Module:
    """Copy a tree of modules without its hooks, so that tracing leaves the user's as it was."""
    twin = object.__new__(type(module))
    for key, value in nn.Module.__getstate__(module).items():
        if key != "forward":
            vars(twin)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
    vars(twin).update({key: value for key, value in vars(nn.Module()).items() if "hook" in key})
    for key, child in own_children(module).items():
        own_children(twin)[key] = None if child is None else copy_without_hooks(unwrap(child))
    return twin


def _trace(block: nn.Module) -> fx.Graph | None:
    try:
        return _LayerTracer().trace(copy_without_hooks(block))
    except Exception:  # a forward that depends on its data cannot be read this way
        return None


def _op_name(node: fx.Node, modules: dict[str, nn.Module]) -> str:
    """Return what a node calls, in lower case and without underscores."""
    op = type(modules[str(node.target)]) if node.op == "call_module" else node.target
    name = op if isinstance(op, str) else op.__name__
    return name.replace("_", "").lower() if node.op.startswith("call") else ""


def _upstream(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """Return, for each node, the nodes that it is computed from."""
    found: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        found[node] = set(inputs).union(*(found[value] for value in inputs))
    return found


def contradicts(block: nn.Module, layout: MLPLayout) -> bool:
    """Whether the block's forward shows that `out_of` does not read the units of all of `into`."""
    modules, graph = dict(named_modules(block)), _trace(block)
    upstream = _upstream(graph) if graph else {}
    layers = [
        n for n in upstream if n.op == "call_module" and is_projection(modules[str(n.target)])
    ]
    if (reader := next((node for node in layers if node.target == layout.out_of), None)) is None:
        return False
    writers = {node for node in layers if node.target in layout.paths()} & upstream[reader]
    between = [node for node in upstream[reader] - writers if upstream[node] & writers]
    across = _ACROSS_UNITS - ({"chunk", "glu", "split"} if layout.fused > 1 else set())
    is_moved = any(node in layers or _op_name(node, modules) in across for node in between)
    return is_moved or {node.target for node in writers} != set(layout.paths())


def modules_between(block: nn.Module, layout: MLPLayout) -> list[str] | None:
    """Name the modules that the units pass through, or return `None` if no trace shows that."""
    upstream = _upstream(graph) if (graph := _trace(block)) else {}
    called = [node for node in upstream if node.op == "call_module"]
    writers = {node for node in called if node.target in layout.paths()}
    if (reader := next((node for node in called if node.target == layout.out_of), None)) is None:
        return None
    return [str(n.target) for n in called if n in upstream[reader] and upstream[n] & writers]


def _halves_last_axis(node: fx.Node, modules: dict[str, nn.Module]) -> bool:
    """Whether the node is `chunk(2, -1)` of a value that nothing else reads."""
    if node.op == "call_module" or _op_name(node, modules) != "chunk":
        return False
    given = dict(zip(("input", "chunks", "dim"), node.args, strict=False)) | node.kwargs
    is_alone = len(node.all_input_nodes[0].users) == 1
    return is_alone and (given.get("chunks"), given.get("dim")) == (2, -1)


def _is_depthwise(layer: nn.Module) -> bool:
    groups = getattr(layer, "groups", 1)
    return groups > 1 and groups == getattr(layer, "in_channels", None)


def traced_layout(block: nn.Module) -> MLPLayout | None:
    """Return a layout if just one layer reads other layers' outputs through elementwise ops."""
    modules = dict(named_modules(block))
    if sum(map(is_projection, modules.values())) < 2 or (graph := _trace(block)) is None:
        return None
    called = {n: modules[str(n.target)] for n in graph.nodes if n.op == "call_module"}
    layers = [node for node, module in called.items() if is_projection(module)]
    if len({node.target for node in layers}) < len(layers):
        return None

    # A fused gate: a linear layer whose output is at once cut into a gate and a value.
    halved = {
        user: node
        for node in layers
        for user in node.users
        if _halves_last_axis(user, modules) and all(p.ndim <= 2 for p in called[node].parameters())
    }

    def unitwise(node: fx.Node) -> bool:
        if node in halved or (node.target is operator.getitem and node.args[0] in halved):
            return True
        return (node in called and is_norm(called[node])) or _op_name(node, modules) in _UNITWISE

    # For each value that is an elementwise function of layers' outputs alone: those layers.
    sources: dict[fx.Node, frozenset[fx.Node]] = {}
    found = []
    for node in graph.nodes:
        inputs = node.all_input_nodes
        known = bool(inputs) and all(value in sources for value in inputs)
        merged = frozenset().union(*(sources[value] for value in inputs)) if known else frozenset()
        if node in layers:
            if known:
                found.append((node, merged))
            sources[node] = frozenset([node])
        elif known and unitwise(node):
            sources[node] = merged
    if len(found) != 1:
        return None
    reader, writers = found[0]
    # The units do not end at a depthwise convolution, and may not at a layer that another follows.
    upstream = _upstream(graph)
    if _is_depthwise(called[reader]) or any(reader in upstream[node] for node in layers):
        return None
    # A linear layer after a convolution reads the last axis, not the channels.
    if len({max(p.ndim for p in called[node].parameters()) for node in (reader, *writers)}) > 1:
        return None
    # Units that something besides the output layer reads are not hidden.
    hidden = {node for node, origin in sources.items() if origin & writers}
    if any(user not in hidden and user is not reader for node in hidden for user in node.users):
        return None
    fused = {2 if node in halved.values() else 1 for node in writers}
    into = [str(node.target) for node in layers if node in writers]
    return MLPLayout(into, str(reader.target), fused.pop()) if len(fused) == 1 else None
