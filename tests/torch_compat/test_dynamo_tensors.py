import pytest
import torch

from gradwire.torch_compat.dynamo_tensors import (
    allow_attributes,
    assert_on_device,
    keep_in_forward,
    refuse_stale_copy,
    set_on_aliases,
    snapshot,
    traced_version_and_storage,
)


@pytest.mark.slow
def test_attributes_of_traced_tensors():
    def function(x):
        whole, other = x + 1, x + 2
        first, second = whole.chunk(2)
        for tensor in (first, second, other):
            allow_attributes(tensor)
            tensor.label = 1
        set_on_aliases(first, "label", 2)
        return x * 0 + 1000 * whole.label + 100 * first.label + 10 * second.label + other.label

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(2))[0] == 2121


def compiled(function, backend="eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def test_versions_and_memories_are_known_while_tracing():
    def facts(x):
        y = x * 1
        before, own = traced_version_and_storage(y)
        after, views = traced_version_and_storage(y[:1].add_(1))
        return after - before, own == views, own == traced_version_and_storage(x)[1], y

    assert compiled(facts)(torch.ones(2))[:3] == (1, True, False)


def parted(_):
    return RuntimeError("they parted")


def test_a_copy_that_parts_from_a_used_source_fails_the_compilation():
    def run(x, use_source):
        source = x * 1
        copy = source.clone()
        refuse_stale_copy(source, copy, parted)
        return copy.mul_(2) + (source if use_source else 0)

    assert compiled(run)(torch.ones(1), False) == 2
    with pytest.raises(RuntimeError, match="they parted"):
        compiled(run)(torch.ones(1), True)


def test_an_assertion_runs_in_the_graph():
    check = compiled(lambda x: assert_on_device(x > 0, "not positive") or x + 1)
    assert check(torch.ones(())) == 2
    with pytest.raises(RuntimeError, match="not positive"):
        check(torch.zeros(()))


class Holder:
    pass


def test_a_snapshot_is_taken_in_the_forward():
    def run(x, factor):
        kept = snapshot(factor)
        keep_in_forward(holder, [kept])
        return x * kept

    holder, x, factor = Holder(), torch.ones(1, requires_grad=True), torch.ones(1)
    y = compiled(run, "aot_eager")(x, factor)
    factor.fill_(5)
    y.backward()
    assert x.grad == 1
