import torch
from torch import nn

from gradwire.core.private.tensors import is_transformed, is_view, reconnect_hooks


def test_batched_gradients_are_told_apart():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(is_transformed(grad)))
    torch.autograd.grad(2 * x, x, torch.ones(2))
    torch.autograd.grad(2 * x, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(lambda row: seen.append(is_transformed(row)) or row)(x)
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
