"""Holds together with routing and rules."""

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.holding import support as s


@pytest.mark.parametrize("hold_first", [False, True])
def test_with_routing(hold_first):
    model, reference, first = s.mlp(), s.mlp(), torch.arange(8) < 4
    start = s.values(model)
    hold = gw.freeze(model, s.region()) if hold_first else None
    with (
        gw.route(model, {"first": "0", "rest": gw.REST}) as router,
        hold or gw.freeze(model, s.region()),
    ):
        with router.batch({"first": first, "rest": ~first}):
            model(s.batch()).square().sum().backward()
        for layer, chosen in ((reference[0], first), (reference[2], ~first)):
            reference(s.batch()[chosen]).square().sum().backward(inputs=list(layer.parameters()))
        s.mask_by_hand(reference)
        for p, q in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(p.grad, q.grad)
        s.adamw(model).step()
        s.assert_held(model, start)


def test_a_rule_cannot_give_held_entries_a_gradient():
    model, reference = s.mlp(), s.mlp()
    s.loss_of(reference).backward()
    with gw.freeze(model, s.region()), gw.rewrite(model, nn.Linear, params=lambda grad: grad + 1):
        s.loss_of(model).backward()
    for name, mask in s.masks().items():
        expected = (reference.get_parameter(name).grad + 1).masked_fill(mask, 0)
        torch.testing.assert_close(model.get_parameter(name).grad, expected)
