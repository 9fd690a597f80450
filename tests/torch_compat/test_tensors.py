import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function

from gradwire.torch_compat.autograd import in_func_transform
from gradwire.torch_compat.tensors import (
    adopt_history,
    alias_of,
    allow_in_place,
    base_of,
    has_gradient_hooks,
    has_own_dispatch,
    is_from_one_view_write,
    is_func_wrapped,
    is_last_hook,
    is_view,
    mark_as_parameter,
    muted_hooks,
    reconnect_hooks,
    storage_id,
    version,
    version_or_zero,
    version_probe,
)


def test_views_share_a_base_a_version_and_a_memory():
    x = torch.zeros(4)
    view = x[1:].add_(1)
    assert base_of(view) is x and base_of(x) is x and version(x) == 1
    assert storage_id(view) == storage_id(x) != storage_id(x.clone())


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Marked])
def test_an_alias_is_no_view_but_shares_memory_and_version(kind):
    x = torch.zeros(2).as_subclass(kind)
    x.note, x._gradwire_0 = "kept", "dropped"
    alias = alias_of(x).add_(1)
    assert type(alias) is kind and base_of(alias) is alias
    assert (x.tolist(), version(x), vars(alias)) == ([1, 1], 1, {"note": "kept"})


def test_subclasses_with_their_own_kernels_are_told_apart():
    jagged = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    tensors = [jagged, torch.ones(1).as_subclass(Marked), torch.ones(1)]
    assert list(map(has_own_dispatch, tensors)) == [True, False, False]


def ones():
    return torch.ones(2, requires_grad=True)


def test_an_alias_can_pass_for_a_parameter():
    alias = ones() * 1
    mark_as_parameter(alias)
    assert isinstance(alias, nn.Parameter)


class Triple(Function):
    @staticmethod
    def forward(ctx, x, as_view):
        return x.view_as(x) if as_view else x.detach()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad, None


def test_an_adopted_history_leaves_saved_tensors_valid():
    x = ones()
    saved = x.relu()
    adopt_history(saved, Triple.apply(saved, False))
    saved.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_functions_view_can_be_allowed_in_place():
    view = Triple.apply(ones() * 1, True)
    with pytest.raises(RuntimeError, match="is a view"):
        view.mul_(2)
    allow_in_place(view)
    assert view.mul_(2).tolist() == [2, 2]


def test_a_witness_follows_the_version_without_the_memory():
    x = torch.zeros(9)
    witness, memory = version_probe(x), weakref.ref(x.untyped_storage())
    x.add_(1)
    del x
    assert version(witness) == 1 and memory() is None


@pytest.mark.parametrize("other_use", [None, "before", "both"])
def test_the_gradient_of_one_write_to_a_view_is_recognised(other_use):
    base, found = ones() * 1, []
    base.grad_fn.register_prehook(lambda g: found.append(is_from_one_view_write(g[0])))
    others = [base * 2 for _ in range([None, "before", "both"].index(other_use))]
    sum(others, base[:].mul_(2)).sum().backward()
    assert found == [other_use is None]


def test_transforms_bases_and_versions():
    x = torch.zeros(2)
    assert not in_func_transform()
    assert torch.func.vmap(lambda t: t + in_func_transform())(x).all()
    x[0].add_(1)
    assert base_of(x[0]) is x and version_or_zero(x) == 1


def test_batched_gradients_are_told_apart():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(is_func_wrapped(grad)))
    torch.autograd.grad(2 * x, x, torch.ones(2))
    torch.autograd.grad(2 * x, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(lambda row: seen.append(is_func_wrapped(row)) or row)(x)
    assert seen == [False, True, True]


def test_hooks_fire_again_after_a_swap():
    weight, seen = nn.Parameter(torch.ones(2)), []
    weight.register_hook(lambda _: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(2)))
    for _ in range(2):
        reconnect_hooks(weight)
    weight.sum().backward()
    assert seen == ["before", "after"]


def test_views():
    flat = torch.zeros(4)
    assert is_view(flat[:2]) and not is_view(flat)


def test_the_last_hook_runs_last():
    x, ran = torch.ones(1, requires_grad=True), []
    handles = [x.register_hook(lambda _, i=i: ran.append(i)) for i in range(2)]
    x.sum().backward()
    assert ran == [0, 1]
    assert [is_last_hook(x, handle.id) for handle in handles] == [False, True]


def test_muted_hooks_come_back_unless_they_were_removed():
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda grad: 2 * grad)
    removed = leaf.register_hook(lambda grad: 3 * grad)
    with muted_hooks([leaf]):
        assert torch.autograd.grad(leaf * 1, leaf)[0] == 1
        removed.remove()
    assert torch.autograd.grad(leaf * 1, leaf)[0] == 2


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen_until_removed(method):
    leaf = torch.ones((), requires_grad=True)
    assert not has_gradient_hooks(leaf)
    with getattr(leaf, method)(lambda _: None):
        assert has_gradient_hooks(leaf)
    assert not has_gradient_hooks(leaf)
