"""Holds, updates, releases, steps, conversions and loads against the rules written on masks."""

import gc

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import gradwire as gw

SHAPE = (3, 4)
SEEDS = st.integers(0, 1000)


def random(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


MASKS = st.builds(
    lambda seed, shape: (random(seed, shape) > 0).expand(SHAPE),
    SEEDS,
    st.sampled_from([SHAPE, SHAPE, (3, 1), (1, 4), (1, 1)]),
)
HELD = precondition(lambda self: self.holds)


class Holds(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3, bias=False)
        self.layer.weight.data = random(-1)
        self.holds = {}  # handle -> (kind, mask)
        self.weight, self.aside = random(-1), torch.zeros(SHAPE).double()
        self.new_optimizer()

    def under(self, *kinds):
        masks = [mask for kind, mask in self.holds.values() if kind in kinds]
        return torch.stack([torch.zeros(SHAPE).bool(), *masks]).any(0)

    def change(self, handle, entry):
        ablated, pruned = self.under("ablate"), self.under("prune")
        self.holds.pop(handle, None)
        if entry:
            self.holds[handle] = entry
        self.aside = torch.where(self.under("ablate") & ~ablated, self.weight, self.aside)
        back = self.aside.to(self.weight.dtype)
        self.weight = torch.where(ablated & ~self.under("ablate"), back, self.weight)
        self.weight[self.under("prune", "ablate")] = 0
        self.momentum[pruned & ~self.under("prune")] = 0

    def pick(self, index):
        return list(self.holds)[index % len(self.holds)]

    @rule(kind=st.sampled_from(["freeze", "prune", "ablate"]), mask=MASKS)
    def hold(self, kind, mask):
        self.change(getattr(gw, kind)(self.layer, gw.entries("weight", mask)), (kind, mask))

    @HELD
    @rule(index=SEEDS, mask=MASKS)
    def update(self, index, mask):
        (handle := self.pick(index)).update(gw.entries("weight", mask))
        self.change(handle, (self.holds[handle][0], mask))

    @HELD
    @rule(index=SEEDS)
    def release(self, index):
        (handle := self.pick(index)).remove()
        self.change(handle, None)

    @HELD
    @rule(index=SEEDS)
    def reload_hold(self, index):
        handle = self.pick(index)
        handle.load_state_dict(handle.state_dict())

    @rule()
    def new_optimizer(self):
        self.optimizer = torch.optim.SGD(self.layer.parameters(), 0.25, 0.5, weight_decay=0.125)
        self.momentum = torch.zeros_like(self.weight)

    @rule(seed=SEEDS, closure=st.booleans())
    def step(self, seed, closure):
        grad = random(seed).to(self.weight.dtype)
        held = self.under("freeze", "prune", "ablate")

        def backward():
            self.optimizer.zero_grad()
            self.layer.weight.backward(grad)
            assert torch.equal(self.layer.weight.grad, grad.masked_fill(held, 0))

        self.optimizer.step(backward if closure else backward())
        if not held.all():  # the optimizer skips a parameter that is held whole
            self.momentum = 0.5 * self.momentum + (grad.masked_fill(held, 0) + 0.125 * self.weight)
        self.weight = torch.where(held, self.weight, self.weight - 0.25 * self.momentum)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def convert(self, dtype):
        self.layer.to(dtype)
        self.weight = self.weight.to(dtype)
        self.new_optimizer()

    @rule(seed=SEEDS, assign=st.booleans())
    def load(self, seed, assign):
        self.weight = random(seed).to(self.weight.dtype)
        self.layer.load_state_dict({"weight": self.weight.clone()}, assign=assign)
        self.aside = self.weight.double().clone()
        self.weight[self.under("prune", "ablate")] = 0
        if assign:
            self.new_optimizer()

    @rule()
    def load_own_checkpoint(self):
        self.layer.load_state_dict({"weight": self.layer.weight.detach().clone()})

    @invariant()
    def weights_agree(self):
        assert torch.equal(self.layer.weight, self.weight)

    def teardown(self):
        for handle in self.holds:
            handle.remove()


@pytest.mark.slow
def test_holds_follow_the_rules():
    gc.freeze()  # each new hold may search the heap for optimizers: keep other tests' out of it
    try:
        run_state_machine_as_test(Holds, settings=settings(stateful_step_count=30))
    finally:
        gc.unfreeze()
