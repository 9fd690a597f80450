"""Nothing is lost when an op fails, or Ctrl-C comes, at any point of a call."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.failures import FailingOp, each_failure, interrupting
from tests.holding import support as s

pytestmark = pytest.mark.slow

OTHER = {"0.weight": torch.arange(20).view(5, 4) % 2 == 0, "0.bias": torch.arange(5) > 0}
# A call enters and leaves several hundred functions. A prime stride reaches each kind of place.
FAILURES = pytest.mark.parametrize(
    ("inject", "every"), [(FailingOp, 1), (interrupting, 7)], ids=["op", "interrupt"]
)


@pytest.fixture(autouse=True)
def another_hold():
    """Keep the global hooks in place: Ctrl-C while they come or go can leave some to later tests.

    `test_interrupts_of_the_only_hold_do_not_harm_later_ones` does that in a process of its own.
    """
    with gw.freeze(s.mlp(), s.region()):
        yield


def gradients(model):
    return [p.grad.clone() for p in model.parameters()]


def attributes(model):
    return [(set(vars(m)), [len(p._backward_hooks or ()) for p in m.parameters()]) for m in model]


@s.HOLDS
@pytest.mark.parametrize("stacked", [False, True])
def test_attaching_is_all_or_nothing(hold, stacked):
    region = s.region()

    def prepare():
        model = s.mlp()
        s.loss_of(model).backward()
        other = gw.ablate(model, s.region(OTHER)) if stacked else gw.Handle()
        before = s.values(model), gradients(model), attributes(model), set(vars(model))
        return lambda: hold(model, region), (model, other, *before)

    for model, other, values, grads, children, own in each_failure(prepare):
        for name, value in s.values(model).items():
            lost = (value == 0) & s.masks()[name] & (hold is gw.prune)
            assert ((value == values[name]) | lost).all()
        assert all(map(torch.equal, gradients(model), grads))
        assert attributes(model) == children and set(vars(model)) == own
        other.remove()
        if hold is not gw.prune:
            s.assert_same(model, s.values(s.mlp()))


@pytest.mark.parametrize("hold", [gw.freeze, gw.ablate])
def test_an_interrupt_while_attaching_loses_nothing(hold):
    region = s.region()

    def prepare():
        model = s.mlp()
        return lambda: hold(model, region), model

    attached = 0
    for model in each_failure(prepare, interrupting, every=7):
        attached += bool(gw.holding.registry.held(model))
        s.assert_same(model, s.values(s.mlp()))
    assert not attached


@s.HOLDS
@FAILURES
@pytest.mark.parametrize("method", ["update", "remove", "load_state_dict"])
def test_a_second_call_finishes(method, inject, every, hold):
    with hold(s.mlp(1), s.region(OTHER)) as source:
        state = source.state_dict()
    argument = {"update": [s.region(OTHER)], "remove": [], "load_state_dict": [state]}[method]

    def prepare():
        model = s.mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        s.train(model, optimizer, 1)
        handle = hold(model, s.region())
        if method != "remove" or inject is interrupting:
            optimizer.step()  # otherwise the gradient is still to be given back
        else:
            gw.holding.optimizer_steps._known_optimizers.add(optimizer)  # spares a search
        call = lambda: getattr(handle, method)(*argument)  # noqa: E731
        return call, (call, model, optimizer, handle)

    def outcome(call, model, optimizer, handle):
        call()
        held = s.values(model)
        handle.remove()
        momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
        return [*held.values(), *model.parameters(), *gradients(model), *momenta]

    expected = outcome(*prepare()[1])
    for context in each_failure(prepare, inject, every):
        assert all(map(torch.equal, outcome(*context), expected))


def load(model, handle, assign=False):
    state = s.mlp(1).state_dict()

    def call():
        try:
            model.load_state_dict(state, assign=assign)
        except RuntimeError as error:  # PyTorch's summary of the failed copies
            raise torch.OutOfMemoryError from error

    return call


def load_by_assigning(model, handle):
    return load(model, handle, assign=True)


def convert(model, handle):
    return model.double


def assign(model, handle):
    weight = nn.Parameter(torch.ones(5, 4))
    return lambda: setattr(model[0], "weight", weight)


def follow(model, handle):
    handle.update(gw.out_features(nn.Linear, [1]))
    model.append(nn.Linear(3, 3))
    return lambda: model(s.batch())


def read_dense_gradients(model, handle):
    def call():
        model.zero_grad()
        with handle.dense_gradients():
            s.loss_of(model).backward()

    return call


@pytest.mark.parametrize("hold", [gw.prune, gw.ablate])
@pytest.mark.parametrize(
    "make_call", [load, load_by_assigning, convert, assign, follow, read_dense_gradients]
)
def test_what_fails_under_a_hold_can_be_done_again(make_call, hold):
    def prepare():
        handle = hold(model := s.mlp(), s.region())
        call = make_call(model, handle)
        return call, (call, model, handle)

    def outcome(call, model, handle):
        call()
        held = s.values(model)
        s.train(model, s.adamw(model), 1)
        handle.remove()
        return [*held.values(), *model.parameters()]

    expected = outcome(*prepare()[1])
    for context in each_failure(prepare):
        assert all(map(torch.equal, outcome(*context), expected))


def test_a_parameter_that_could_not_be_replaced_stays_held():
    def prepare():
        handle = gw.ablate(model := s.mlp(), s.region())
        return assign(model, handle), (model, handle)

    for model, handle in each_failure(prepare):
        s.assert_trains_held(model, s.zeros(model))
        handle.remove()
        s.assert_held(model, s.values(s.mlp()))


def test_interrupts_of_the_only_hold_do_not_harm_later_ones():
    script = """
from tests.holding.test_failures import *

for hold in (gw.freeze, gw.ablate):
    test_an_interrupt_while_attaching_loses_nothing(hold)
    test_a_second_call_finishes("remove", interrupting, 7, hold)
test_a_parameter_that_could_not_be_replaced_stays_held()
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@FAILURES
@pytest.mark.parametrize("hold", [gw.freeze, gw.prune, "idle"])
def test_a_step_that_fails_moves_nothing_held(hold, inject, every):
    def prepare():
        model = s.mlp()
        s.train(model, optimizer := s.adamw(model), 1)
        if hold == "idle":
            handle = gw.route(model, {"idle": s.region(), "rest": gw.REST}, hold_idle=True)
            s.mask_by_hand(model)
        else:
            handle = hold(model, s.region())
        before = s.values(model), copy.deepcopy(list(optimizer.state.values()))
        return optimizer.step, (model, optimizer, handle, *before)

    for model, optimizer, handle, values, states in each_failure(prepare, inject, every):
        s.assert_held(model, values)
        assert all(p.grad is not None for p in model.parameters())
        for (name, p), state in zip(model.named_parameters(), states, strict=True):
            mask = s.masks()[name] & (hold == "idle")
            assert torch.equal(optimizer.state[p]["exp_avg"][mask], state["exp_avg"][mask])
        handle.remove()


def test_if_putting_back_fails_too_a_new_optimizer_finishes_it():
    class FailingFromThenOn(FailingOp):
        def __torch_dispatch__(self, *args, **kwargs):
            self.left = max(self.left, 0)
            return super().__torch_dispatch__(*args, **kwargs)

    def prepare():
        model = s.mlp()
        handle = gw.freeze(model, s.region())
        s.loss_of(model).backward()
        return lambda: s.adamw(model).step(), (model, handle)

    for model, handle in each_failure(prepare, FailingFromThenOn, every=3):
        torch.optim.SGD(model.parameters(), 0.1).step()
        s.assert_held(model, s.values(s.mlp()))
        handle.remove()


@pytest.mark.parametrize("hold", [gw.freeze, gw.ablate])
def test_a_hold_on_rows_never_allocates_a_whole_parameter(hold):
    class Largest(FailingOp):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.data_ptr() != layer.weight.data_ptr():
                self.left = max(self.left, result.numel())
            return result

    layer = nn.Linear(64, 64)
    with Largest(0) as largest:
        hold(layer, gw.out_features("", [0, 5])).remove()
    assert largest.left <= 2 * 64
