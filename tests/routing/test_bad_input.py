import math

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
from tests.routing.reference import COMPILES, assert_same, gradients, mlp, plain_gradients, score

pytestmark = pytest.mark.usefixtures("float64")
ONES, W = {"head": 1, "rest": 1}, [1.0, 0.0, 0.1, -2.0]


@pytest.fixture
def setup():
    """A routed model, whose next step must be right whatever the test did to it."""
    model, x = mlp(), torch.randn(4, 4)
    expected = plain_gradients(model, lambda m: score(m(x)), W)
    router = gw.route(model, {"head": "3", "rest": gw.REST})
    modes = torch.overrides._get_current_function_mode_stack()  # a default device is one
    yield model, x, router
    assert torch.overrides._get_current_function_mode_stack() == modes
    model.zero_grad()
    with router.batch({"head": W, "rest": W}):
        score(model(x)).sum().backward()
    assert_same(gradients(model), expected)


@pytest.mark.parametrize(
    ("regions", "error", "message"),
    [
        ({"a": "3.wieght"}, gw.SelectionError, r"3\.weight"),
        ({"a": gw.out_features("0", [6])}, gw.SelectionError, "6"),
        ({"a": "0", "b": gw.out_features("0", 1)}, gw.RoutingError, r"'a' and 'b' in '0\.weight'"),
        ({"a": gw.REST, "b": gw.REST}, gw.RoutingError, "overlap"),
        ({}, gw.RoutingError, "dict"),
        (["0"], gw.RoutingError, "dict"),
    ],
)
def test_bad_regions_leave_the_model_alone(regions, error, message):
    model = mlp()
    before = [dict(vars(m)) for m in model.modules()]
    with pytest.raises(error, match=message):
        gw.route(model, regions)
    assert [dict(vars(m)) for m in model.modules()] == before
    assert not any(p._backward_hooks for p in model.parameters())


@pytest.mark.parametrize(
    ("weights", "silence", "message"),
    [
        ({"head": 1}, None, "No weights for region 'rest'"),
        ({**ONES, "haed": 1}, None, "'haed'.*'head'"),
        (ONES, {"rst": True}, "'rst'.*'rest'"),
        ({**ONES, "head": [1, 0, 1]}, None, r"'head'.*\(3,\).*4 examples"),
        ({**ONES, "head": [1]}, None, r"'head'.*\(1,\).*4 examples"),
        ({**ONES, "head": torch.ones(4, 1)}, None, "per_token"),
        ({**ONES, "head": gw.per_token(torch.ones(4))}, None, "per_token"),
        ({**ONES, "head": gw.per_token(torch.ones(4, 3))}, None, "4 tokens"),
        ({**ONES, "head": [1, math.nan, 0, 0]}, None, "'head'.*NaN"),
        ({**ONES, "head": math.inf}, None, "'head'.*infinity"),
        ({**ONES, "head": "all"}, None, "not numbers"),
        ({**ONES, "head": None}, None, "not numbers"),
        ({**ONES, "head": 1j}, None, "real"),
        (ONES, {"head": [0.5, 0, 0, 0]}, "bool"),
        (ONES, {"head": [True, False]}, r"\(2,\)"),
        ([1, 1], None, "dict"),
    ],
)
def test_bad_weights(setup, weights, silence, message):
    model, x, router = setup
    with pytest.raises(gw.RoutingError, match=message), router.batch(weights, silence=silence):
        model(x)


def test_a_backward_inside_the_block_needs_all_the_weights(setup):
    model, x, router = setup
    with router.batch({"head": 1}) as batch:
        with pytest.raises(gw.RoutingError, match="No weights for region 'rest'"):
            model(x).sum().backward()
        with pytest.raises(gw.RoutingError, match=r"\(2,\)"):
            batch.assign({"rest": [1, 2]})
        batch.assign({"rest": 1})
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(gw.RoutingError, match="after the batch's block"):
        batch.assign({"rest": 0})


@pytest.mark.parametrize("first", [ONES, None])
def test_new_weights_between_two_forwards(setup, first):
    model, x, router = setup
    with pytest.raises(gw.RoutingError, match=r"'head'.*between two"), router.batch(first) as batch:
        for weights in (W, 1):
            model(x)
            batch.assign({"head": weights, "rest": 1})


def test_a_forward_outside_a_batch(setup):
    model, x, _ = setup
    for module in (model, model[0]):
        with pytest.raises(gw.RoutingError, match="outside a batch"):
            module(x)
    with torch.no_grad():
        assert model(x).shape == (4, 4)
    with torch.inference_mode():
        assert model(x).shape == (4, 4)


def test_a_forward_from_before_the_router():
    model = mlp()
    loss = model(torch.randn(4, 4)).sum()
    with gw.route(model, {"head": "3"}), pytest.raises(gw.RoutingError, match="did not see"):
        loss.backward()


def test_a_penalty_inside_the_batch(setup):
    model, x, router = setup
    with router.batch({"head": W, "rest": W}):
        loss, penalty = model(x).sum(), model[0].weight.square().sum()
        with pytest.raises(gw.RoutingError, match=r"'0\.weight'.*unrouted"):
            loss + penalty
    with pytest.raises(gw.RoutingError, match=r"'0\.weight'.*unrouted"):
        (loss + penalty).backward()


def test_batches_do_not_nest(setup):
    router = setup[2]
    with (
        pytest.warns(gw.GradwireWarning, match="no forward"),
        router.batch(ONES) as batch,
        pytest.raises(gw.RoutingError, match="nested"),
    ):
        router.batch(ONES).__enter__()
    with pytest.raises(gw.RoutingError, match="twice"):
        batch.__enter__()


def test_a_parameter_has_one_router(setup):
    with pytest.raises(gw.RoutingError, match=r"'3\.bias' belongs to another router"):
        gw.route(setup[0], {"again": "3"})


def test_a_removed_router_says_so():
    with gw.route(mlp(), {"head": "3"}) as router:
        pass
    with pytest.raises(gw.RoutingError, match="removed"), router.batch({"head": 1}):
        pass


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_forward(setup, error):
    model, x, router = setup

    def stop(*_):
        raise error

    with model[1].register_forward_hook(stop), pytest.raises(error), router.batch(ONES):
        model(x)
    assert vars(x) == {}


def test_batch_norm_in_training():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(4, 4)
    with gw.route(model, {"first": "0"}) as router, router.batch({"first": W}):  # noqa: SIM117
        with pytest.raises(gw.RoutingError, match=r"'1'.*training mode.*allow_mixing"):
            model(x)
    assert not model[1].running_mean.any()

    hidden = model[0](x)
    (arriving,) = torch.autograd.grad(score(model[1](hidden)).sum(), hidden)
    with gw.route(model, {"first": "0"}, allow_mixing=True).batch({"first": W}):
        score(model(x)).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, (arriving.T * torch.tensor(W)) @ x)


@pytest.mark.parametrize(
    "make", [list, np.array, lambda w: np.array(w[::-1])[::-1], torch.tensor, tuple]
)
def test_weights_of_any_kind_are_copied(make):
    model, x, weights = nn.Linear(4, 1), torch.randn(4, 4), make(W)
    with gw.route(model, {"all": gw.REST}).batch({"all": weights}):
        loss = model(x).sum()
    if not isinstance(weights, tuple):
        weights[0] = 7.0
    loss.backward()
    torch.testing.assert_close(model.weight.grad[0], torch.tensor(W) @ x, rtol=1e-12, atol=0)


def test_what_cannot_carry_a_router():
    with pytest.raises(gw.GradwireError, match="TorchScript"):
        gw.route(torch.jit.script(mlp()), {"all": gw.REST})
    with pytest.raises(gw.RoutingError, match="DistributedDataParallel"):
        gw.route(nn.DataParallel(mlp()), {"all": gw.REST})
    with pytest.raises(gw.RoutingError, match="lazy"):
        gw.route(nn.LazyLinear(3), {"all": gw.REST})


@pytest.mark.skipif(COMPILES, reason="for releases before 2.13")
def test_compiling_on_an_old_torch():
    model = mlp()
    batch = gw.route(model, {"all": gw.REST}).batch({"all": 1})
    with pytest.raises(RuntimeError, match=r"needs torch 2\.13"), batch:
        torch.compile(model, backend="eager")(torch.randn(4, 4))


def test_a_resized_parameter():
    model = nn.Linear(4, 4)
    router = gw.route(model, {"w": "weight"})
    model.weight = nn.Parameter(torch.randn(5, 4))
    with pytest.raises(gw.RoutingError, match="'weight' changed shape"), router.batch({"w": 1}):
        pass
