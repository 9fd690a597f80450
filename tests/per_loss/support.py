"""A small model with two losses, and their gradients from plain autograd."""

import torch
from torch import nn

import gradwire as gw

ROWS = torch.tensor([False, True, True, False, False, False])


def network():
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)
    )


def two_losses(out):
    return out.square().mean(), out.sin().sum()


def pairs_for(out):
    """The second loss teaches two rows of layer 3; the first the others, and layer 0."""
    first, second = two_losses(out)
    others = gw.out_features("3", ~ROWS)
    return [(first, ["0", others]), (second, gw.out_features("3", ROWS))]


def plain(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return dict(zip(names, grads, strict=True))


def expected_for(model, x):
    """What `pairs_for` should give, by name, with `None` for the parameters in no region."""
    first, second = (plain(loss, model) for loss in two_losses(model(x)))
    return dict.fromkeys(first) | {
        "0.weight": first["0.weight"],
        "0.bias": first["0.bias"],
        "3.weight": torch.where(ROWS[:, None], second["3.weight"], first["3.weight"]),
        "3.bias": torch.where(ROWS, second["3.bias"], first["3.bias"]),
    }


def assert_gradients(model, expected, times=1):
    for name, parameter in model.named_parameters():
        if expected[name] is None:
            assert parameter.grad is None, name
        else:
            torch.testing.assert_close(parameter.grad.to_dense(), times * expected[name], msg=name)
