"""`hold_idle`: a region that no example taught does not move."""

import copy

import pytest
import torch

import gradwire as gw
from tests.routing.reference import mlp, score

NONE, SOME = [False] * 4, [True, False, True, False]


class Run:
    def __init__(self, **options):
        self.model, self.x = mlp(), torch.randn(4, 4)
        regions = {"units": gw.out_features("0", [0, 1]), "rest": gw.REST}
        self.router = gw.route(self.model, regions, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.1)
        self.moved(SOME)

    def backward(self, weights):
        with self.router.batch({"units": weights, "rest": 1}):
            score(self.model(self.x)).sum().backward()

    def moved(self, *accumulated):
        """Step, and say whether the region moved. The rest must."""
        before = copy.deepcopy(self.model[0].weight.detach())
        for weights in accumulated:
            self.backward(weights)
        self.optimizer.step()
        self.optimizer.zero_grad()
        changed = self.model[0].weight != before
        assert changed[2:].all() and changed[:2].all() == changed[:2].any()
        return bool(changed[:2].any())


def test_without_it_momentum_moves_an_idle_region():
    assert Run().moved(NONE)


@pytest.mark.parametrize(
    ("accumulated", "moves"),
    [
        ([NONE], False),
        ([0.0], False),
        ([NONE, NONE], False),
        ([SOME, NONE], True),
        ([NONE, SOME], True),
    ],
)
def test_a_region_moves_if_any_accumulated_batch_taught_it(accumulated, moves):
    run = Run(hold_idle=True)
    assert run.moved(*accumulated) == moves
    assert not run.moved(NONE)
    assert run.moved(SOME)


def test_a_batch_without_a_backward_or_with_dropped_gradients_teaches_nothing():
    run = Run(hold_idle=True)
    with run.router.batch({"units": 1, "rest": 1}):
        run.model(run.x)
    assert not run.moved(NONE)
    for set_to_none in (True, False):
        run.backward(SOME)
        run.optimizer.zero_grad(set_to_none)
        assert not run.moved(NONE)
    with run.router.batch({"units": 1, "rest": 1}):
        torch.autograd.grad(run.model(run.x.requires_grad_()).sum(), run.x)
    assert not run.moved(NONE)


def test_an_unrouted_gradient_teaches():
    run = Run(hold_idle=True)
    with run.router.unrouted():
        run.model[0].weight.square().sum().backward()
    assert run.moved(NONE)
    assert not run.moved(NONE)


def test_removal_ends_it():
    run = Run(hold_idle=True)
    run.backward(NONE)
    run.router.remove()
    assert run.moved()
