import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradwire.core.private import aliasing


def ones():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("retain", [False, True])
def test_the_running_backward_is_described(retain):
    x, log = ones(), []
    used, unused = x * 2, x * 3

    def look(grads):
        log.append(aliasing.backward_id() >= 0 and aliasing.running_node() is used.grad_fn)
        log.append((aliasing.will_run(used.grad_fn), aliasing.will_run(unused.grad_fn)))
        log.append(aliasing.keeps_graph())
        aliasing.after_backward(lambda: log.append(x.grad.tolist()))

    used.grad_fn.register_prehook(look)
    used.sum().backward(retain_graph=retain)
    assert log == [True, (True, False), retain, [2, 2]] and aliasing.backward_id() == -1


def test_nodes_are_numbered_in_order():
    number = aliasing.next_node_number()
    assert [aliasing.node_number((ones() * 2).grad_fn) for _ in "ab"] == [number, number + 1]


def test_transforms_are_noticed_and_seen_through():
    x, log = torch.ones(3, 2), []
    torch.vmap(lambda r: log.append((aliasing.transforming(), aliasing.untransformed(r))) or r)(x)
    assert log[0][0] and log[0][1].shape == (3, 2) and not aliasing.transforming()


def test_unobserved_ops_pass_modes_by():
    with torch.device("meta"), aliasing.unobserved():
        assert torch.ones(1).device.type == "cpu"


def test_views_share_a_base_a_version_and_a_memory():
    x = torch.zeros(4)
    view = x[1:].add_(1)
    assert aliasing.base_of(view) is x and aliasing.base_of(x) is x and aliasing.version(x) == 1
    assert aliasing.memory_of(view) == aliasing.memory_of(x) != aliasing.memory_of(x.clone())


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Marked])
def test_an_alias_is_no_view_but_shares_memory_and_version(kind):
    x = torch.zeros(2).as_subclass(kind)
    x.note, x._gradwire_0 = "kept", "dropped"
    alias = aliasing.alias_of(x).add_(1)
    assert type(alias) is kind and aliasing.base_of(alias) is alias
    assert (x.tolist(), aliasing.version(x), vars(alias)) == ([1, 1], 1, {"note": "kept"})


def test_subclasses_with_their_own_kernels_are_told_apart():
    jagged = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    tensors = [jagged, torch.ones(1).as_subclass(Marked), torch.ones(1)]
    assert list(map(aliasing.has_own_dispatch, tensors)) == [True, False, False]


def test_an_alias_can_pass_for_a_parameter():
    alias = ones() * 1
    aliasing.pass_for_parameter(alias)
    assert isinstance(alias, nn.Parameter)


class Triple(Function):
    @staticmethod
    def forward(ctx, x, as_view):
        return x.view_as(x) if as_view else x.detach()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad, None


def test_a_function_applies_directly():
    x = ones()
    aliasing.direct_apply(Triple)(x, False).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_adopted_history_leaves_saved_tensors_valid():
    x = ones()
    saved = x.relu()
    aliasing.adopt(saved, Triple.apply(saved, False))
    saved.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_functions_view_can_be_allowed_in_place():
    view = Triple.apply(ones() * 1, True)
    with pytest.raises(RuntimeError, match="is a view"):
        view.mul_(2)
    aliasing.allow_in_place(view)
    assert view.mul_(2).tolist() == [2, 2]


def test_a_witness_follows_the_version_without_the_memory():
    x = torch.zeros(9)
    witness, memory = aliasing.version_witness(x), weakref.ref(x.untyped_storage())
    x.add_(1)
    del x
    assert aliasing.version(witness) == 1 and memory() is None


@pytest.mark.parametrize("other_use", [None, "before", "both"])
def test_the_gradient_of_one_write_to_a_view_is_recognised(other_use):
    base, found = ones() * 1, []
    base.grad_fn.register_prehook(lambda g: found.append(aliasing.is_from_one_view_write(g[0])))
    others = [base * 2 for _ in range([None, "before", "both"].index(other_use))]
    sum(others, base[:].mul_(2)).sum().backward()
    assert found == [other_use is None]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_recognised(reentrant):
    log = []

    def stretch(x):
        log.append(aliasing.in_recomputation())
        return x.sin()

    checkpoint(stretch, ones(), use_reentrant=reentrant).sum().backward()
    assert log == [False, True]
