import itertools
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from gradwire.torch_compat import dynamo
from gradwire.torch_compat.dynamo import (
    CHECKPOINT_OP,
    OLD_DYNAMO,
    call_now_on_old_dynamo,
    graph_break,
    in_compiled_graph,
    inline_only,
    inline_only_recursively,
    raise_recursion_limit,
    set_frame_compiler,
    trace_time_constant,
    uncompiled,
    with_side_effects,
)


@pytest.mark.slow
def test_a_constant_is_computed_once_while_tracing():
    numbers = itertools.count(1)
    number = trace_time_constant(lambda: next(numbers))
    run = torch.compile(lambda x: x * number(), backend="eager", fullgraph=True)
    assert [run(torch.ones(())).item() for _ in "ab"] == [1, 1]


@pytest.mark.slow
def test_no_compilation_starts_at_or_below_a_marked_function():
    def below(x):
        return x + 1

    marked, counter = inline_only_recursively(lambda x: below(x) + 1), CompileCounter()
    assert torch.compile(marked, backend=counter)(torch.ones(1)) == 3 and counter.frame_count == 0
    assert torch.compile(lambda x: marked(x), backend=counter, fullgraph=True)(torch.ones(1)) == 3
    assert counter.op_count == 2


@pytest.mark.slow
def test_a_traced_checkpoint_may_change_python_state():
    def body(x):
        log.append("ran")
        return x * len(log)

    def run(x):
        return checkpoint(lambda h: with_side_effects(body)(h), x, use_reentrant=False)

    log, graphs = [], []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    y = torch.compile(run, backend=backend, fullgraph=True)(torch.ones(1, requires_grad=True))
    names = [getattr(node.target, "__name__", None) for node in graphs[0].graph.nodes]
    assert y == 1 and CHECKPOINT_OP in names
    assert log == ["ran"] or OLD_DYNAMO  # which forgets the change at the checkpoint's end


@pytest.mark.slow
def test_the_ops_of_a_running_graph_are_told_from_eager_ones():
    class Look(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if not torch.compiler.is_compiling() and func is torch.sin:
                log.append(in_compiled_graph(outermost.__code__))
            return func(*args, **(kwargs or {}))

    def outermost(function):
        with Look():
            function(torch.ones(1))

    log = []
    outermost(torch.sin)
    outermost(torch.compile(lambda x: torch.sin(x), backend="eager", fullgraph=True))
    assert log == [False, True]


@pytest.mark.slow
def test_dynamo_stays_out():
    traced = uncompiled(lambda: torch.compiler.is_compiling())
    run = torch.compile(lambda x: x + traced(), backend="eager")
    assert run(torch.zeros(())) == 0


@pytest.mark.slow
def test_the_frame_compiler_can_be_set_aside():
    def peek(x):
        compiler = set_frame_compiler(None)
        found.append(compiler is not None)
        y = (lambda: x + 1)()
        set_frame_compiler(compiler)
        return y

    found, counter = [], CompileCounter()
    peek = inline_only(peek)
    torch.compile(peek, backend=counter)(torch.ones(1))
    peek(torch.ones(1))
    assert found == [True, False] and counter.frame_count == 0


def compiled(function, backend="eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def test_inline_only_code_is_traced_as_part_of_its_caller():
    inner = inline_only(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert compiled(lambda x: inner(x))(torch.zeros(1)) == 1


def test_the_recursion_limit_rises_for_a_trace_only(monkeypatch):
    limit = sys.getrecursionlimit()
    monkeypatch.setattr(dynamo, "_RECURSION_HEADROOM", limit)

    @dynamo.trace_time_constant
    def limit_now():
        return sys.getrecursionlimit()

    def run(x):
        raise_recursion_limit()
        return x * limit_now()

    assert compiled(run)(torch.ones(1)) > limit == sys.getrecursionlimit()


class Holder:
    pass


def test_constants_and_objects_reach_a_call_at_trace_time(monkeypatch):
    def note(argument):
        log.append(argument)

    def run(x):
        for argument in ((torch.Tensor, [1]), holder, (x, 1)):
            call_now_on_old_dynamo(note, argument)
        return x + 1

    log, holder = [], Holder()
    monkeypatch.setattr(dynamo, "OLD_DYNAMO", True)
    compiled(run)(torch.ones(1))
    assert log == [(torch.Tensor, [1]), holder]


def test_a_graph_can_be_broken_with_a_reason():
    with pytest.raises(RuntimeError, match="my reason"):
        compiled(lambda x: graph_break("my reason") or x + 1)(torch.ones(1))
