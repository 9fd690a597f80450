"""Read a small MLP's layout from its `forward`, where its layers' names do not tell it."""

import copy
from typing import Any

from torch import fx, nn

from gradwire.core.names import named_modules
from gradwire.core.private.modules import own_children
from gradwire.selection.features import is_norm, is_projection
from gradwire.selection.layouts import MLPLayout

# Ops after which each unit is where it was, by lower-case name without underscores.
_UNITWISE = frozenset(
    """abs add alphadropout celu clamp clip clone contiguous div dropout dropout1d dropout2d
    dropout3d elu erf exp float gelu hardshrink hardsigmoid hardswish hardtanh iadd identity imul
    leakyrelu logsigmoid mish mul neg pow prelu relu relu6 rrelu selu sigmoid silu sin softplus
    softshrink softsign square sub tanh tanhshrink threshold to truediv""".split()  # noqa: SIM905
)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_projection(m) or is_norm(m) or super().is_leaf_module(m, module_qualified_name)


def _skeleton(module: nn.Module) -> nn.Module:
    """Copy a tree of modules without its hooks or tensors: tracing runs the user's code on it."""
    twin = object.__new__(type(module))
    state: dict[str, Any] = {
        key: copy.copy(value) if isinstance(value, list | dict | set) else value
        for key, value in vars(module).items()
        if key != "forward"
    }
    vars(twin).update(state)
    for key, value in vars(nn.Module()).items():
        if "hook" in key:
            vars(twin)[key] = value
    children = dict(named_modules(module))
    own_children(twin).update(
        {k: _skeleton(children[k]) for k in own_children(twin) if k in children}
    )
    return twin


def traced_layout(block: nn.Module) -> MLPLayout | None:
    """Return the layout of a block in which exactly one layer reads others unit by unit."""
    if not any(is_projection(module) for name, module in named_modules(block) if name):
        return None
    twin = _skeleton(block)
    try:
        graph = _Tracer().trace(twin)
    except Exception:  # a forward that depends on its data cannot be read this way
        return None
    modules = dict(named_modules(twin))
    called = {n: modules[str(n.target)] for n in graph.nodes if n.op == "call_module"}
    layers = [node for node, module in called.items() if is_projection(module)]
    if len({node.target for node in layers}) < len(layers):
        return None

    def unitwise(node: fx.Node) -> bool:
        if node in called and is_norm(called[node]):
            return True
        op = type(called[node]) if node in called else node.target
        name = op if isinstance(op, str) else op.__name__
        return node.op.startswith("call") and name.replace("_", "").lower() in _UNITWISE

    # For each value: the layers whose outputs it holds in their own order, and nothing else.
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
    # Units that also leave by another way are not hidden.
    hidden = {node for node, origin in sources.items() if origin & writers}
    if any(user not in hidden and user is not reader for node in hidden for user in node.users):
        return None
    return MLPLayout([str(node.target) for node in layers if node in writers], str(reader.target))
