import itertools

import torch
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from gradwire.core.private import compiler
from gradwire.core.private.tracing import OLD_DYNAMO


def test_a_constant_is_computed_once_while_tracing():
    numbers = itertools.count(1)
    number = compiler.constant(lambda: next(numbers))
    run = torch.compile(lambda x: x * number(), backend="eager", fullgraph=True)
    assert [run(torch.ones(())).item() for _ in "ab"] == [1, 1]


def test_no_compilation_starts_at_or_below_a_marked_function():
    def below(x):
        return x + 1

    marked, counter = compiler.never_a_frame(lambda x: below(x) + 1), CompileCounter()
    assert torch.compile(marked, backend=counter)(torch.ones(1)) == 3 and counter.frame_count == 0
    assert torch.compile(lambda x: marked(x), backend=counter, fullgraph=True)(torch.ones(1)) == 3
    assert counter.op_count == 2


def test_a_traced_checkpoint_may_change_python_state():
    def body(x):
        log.append("ran")
        return x * len(log)

    def run(x):
        return checkpoint(lambda h: compiler.with_side_effects(body)(h), x, use_reentrant=False)

    log, graphs = [], []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    y = torch.compile(run, backend=backend, fullgraph=True)(torch.ones(1, requires_grad=True))
    names = [getattr(node.target, "__name__", None) for node in graphs[0].graph.nodes]
    assert y == 1 and compiler.CHECKPOINT_OP in names
    assert log == ["ran"] or OLD_DYNAMO  # which forgets the change at the checkpoint's end


def test_the_ops_of_a_running_graph_are_told_from_eager_ones():
    class Look(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if not torch.compiler.is_compiling() and func is torch.sin:
                log.append(compiler.in_compiled_graph(outermost.__code__))
            return func(*args, **(kwargs or {}))

    def outermost(function):
        with Look():
            function(torch.ones(1))

    log = []
    outermost(torch.sin)
    outermost(torch.compile(lambda x: torch.sin(x), backend="eager", fullgraph=True))
    assert log == [False, True]
