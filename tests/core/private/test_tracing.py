import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from gradwire.core.private import tracing
from gradwire.torch_compat import dynamo


def compiled(function, backend="eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def test_the_frame_compiler_can_be_set_aside():
    def peek(x):
        compiler = tracing.set_frame_compiler(None)
        found.append(compiler is not None)
        y = (lambda: x + 1)()
        tracing.set_frame_compiler(compiler)
        return y

    found, counter = [], CompileCounter()
    peek = tracing.inline_only(peek)
    torch.compile(peek, backend=counter)(torch.ones(1))
    peek(torch.ones(1))
    assert found == [True, False] and counter.frame_count == 0


def test_inline_only_code_is_traced_as_part_of_its_caller():
    inner = tracing.inline_only(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert compiled(lambda x: inner(x))(torch.zeros(1)) == 1


def test_versions_and_memories_are_known_while_tracing():
    def facts(x):
        y = x * 1
        before, own = tracing.traced_version_and_memory(y)
        after, views = tracing.traced_version_and_memory(y[:1].add_(1))
        return after - before, own == views, own == tracing.traced_version_and_memory(x)[1], y

    assert compiled(facts)(torch.ones(2))[:3] == (1, True, False)


def parted(_):
    return RuntimeError("they parted")


def test_a_copy_that_parts_from_a_used_source_fails_the_compilation():
    def run(x, use_source):
        source = x * 1
        copy = source.clone()
        tracing.refuse_if_they_part(source, copy, parted)
        return copy.mul_(2) + (source if use_source else 0)

    assert compiled(run)(torch.ones(1), False) == 2
    with pytest.raises(RuntimeError, match="they parted"):
        compiled(run)(torch.ones(1), True)


def test_the_recursion_limit_rises_for_a_trace_only(monkeypatch):
    limit = sys.getrecursionlimit()
    monkeypatch.setattr(dynamo, "_RECURSION_HEADROOM", limit)

    @dynamo.trace_time_constant
    def limit_now():
        return sys.getrecursionlimit()

    def run(x):
        tracing.make_room()
        return x * limit_now()

    assert compiled(run)(torch.ones(1)) > limit == sys.getrecursionlimit()


def test_constants_and_objects_reach_a_call_at_trace_time(monkeypatch):
    def note(argument):
        log.append(argument)

    def run(x):
        for argument in ((torch.Tensor, [1]), holder, (x, 1)):
            tracing.also_while_tracing(note, argument)
        return x + 1

    log, holder = [], Holder()
    monkeypatch.setattr(dynamo, "OLD_DYNAMO", True)
    compiled(run)(torch.ones(1))
    assert log == [(torch.Tensor, [1]), holder]


def test_an_assertion_runs_in_the_graph():
    check = compiled(lambda x: tracing.assert_on_device(x > 0, "not positive") or x + 1)
    assert check(torch.ones(())) == 2
    with pytest.raises(RuntimeError, match="not positive"):
        check(torch.zeros(()))


class Holder:
    pass


def test_a_snapshot_is_taken_in_the_forward():
    def run(x, factor):
        kept = tracing.snapshot(factor)
        tracing.keep_in_forward(holder, [kept])
        return x * kept

    holder, x, factor = Holder(), torch.ones(1, requires_grad=True), torch.ones(1)
    y = compiled(run, "aot_eager")(x, factor)
    factor.fill_(5)
    y.backward()
    assert x.grad == 1


def test_a_graph_can_be_broken_with_a_reason():
    with pytest.raises(RuntimeError, match="my reason"):
        compiled(lambda x: tracing.leave_to_eager("my reason") or x + 1)(torch.ones(1))
