import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.holding import support as s

# `gw.ablate(model, s.region()).state_dict()` for the model of `counting()`, in format 1.
FIXTURE = Path(__file__).with_name("ablation_v1.pt")


@torch.no_grad()
def counting():
    model = s.mlp()
    for p in model.parameters():
        p.copy_(torch.arange(p.numel()).view_as(p) + 1)
    return model


def test_a_file_of_format_1_loads():
    model = s.mlp()
    with gw.ablate(model, gw.out_features("0", [])) as hold:
        hold.load_state_dict(torch.load(FIXTURE, weights_only=True))
        s.assert_trains_held(model, s.zeros(model))
    s.assert_held(model, s.values(counting()))


@pytest.mark.parametrize("hold_first", [False, True])
@pytest.mark.parametrize("hold", [gw.freeze, gw.prune, gw.ablate])
def test_training_resumes_bit_for_bit(hold, hold_first):
    first = gw.out_features("0", [2, 4])
    model = s.mlp()
    optimizer, handle = s.adamw(model), hold(model, first)
    s.train(model, optimizer)
    handle.update(s.region())
    s.train(model, optimizer, 1)
    torch.save([part.state_dict() for part in (model, optimizer, handle)], file := io.BytesIO())

    resumed = s.mlp(1)
    parts = resumed, s.adamw(resumed), hold(resumed, first)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in list(zip(parts, states, strict=True))[:: -1 if hold_first else 1]:
        part.load_state_dict(state)
    for each, its_optimizer, its_hold in ((model, optimizer, handle), parts):
        s.train(each, its_optimizer)
        its_hold.remove()
        s.train(each, its_optimizer)
    s.assert_same(resumed, s.values(model))


def test_a_state_is_a_copy():
    model = s.mlp()
    start = s.values(model)
    with gw.ablate(model, s.region()) as hold:
        hold.load_state_dict(state := hold.state_dict())
        for each in (state, hold.state_dict()):
            for item in each["parameters"].values():
                item["values"].zero_()
                if item["flags"] is not None:
                    item["flags"].zero_()
        s.assert_trains_held(model, s.zeros(model))
    s.assert_held(model, start)


def state_of(model, hold=gw.ablate):
    with hold(model, "") as handle:
        return handle.state_dict()


def damaged(**changes):
    state = copy.deepcopy(state_of(s.mlp()))
    state["parameters"]["2.weight"].update(changes)
    return state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"version": 2}, "version 2.*Upgrade"),
        (lambda: s.mlp().state_dict(), "not a saved hold"),
        (lambda: None, "not a saved hold"),
        (lambda: state_of(s.mlp(), gw.prune), "that of gw.prune"),
        (lambda: state_of(nn.Linear(4, 5)), "names 'weight', which this model does not have"),
        (lambda: state_of(nn.Sequential(nn.Linear(4, 6))), r"'0.weight' with shape \(6, 4\)"),
        (lambda: damaged(values=torch.ones(2)), "'2.weight' is damaged"),
        (lambda: damaged(dim=0, flags=torch.ones(2).bool()), "'2.weight' is damaged"),
        (lambda: damaged(dim=7), "'2.weight' is damaged"),
        (lambda: damaged(dim=0.0, flags=torch.ones(3).bool()), "'2.weight' is damaged"),
        (lambda: damaged(dim=torch.ones(2)), "'2.weight' is damaged"),
        (lambda: damaged(shape=[torch.ones(2), 5]), "'2.weight' is damaged"),
        (lambda: damaged(values=torch.ones(3, 5, device="meta")), "'2.weight' is damaged"),
        (lambda: damaged(values=torch.ones(3, 5).to_sparse()), "'2.weight' is damaged"),
        (lambda: damaged(values=torch.ones(3, 5).long()), "'2.weight' is damaged"),
        (lambda: damaged(flags=torch.ones(3, 5).bool().to("meta")), "'2.weight' is damaged"),
        (lambda: state_of(s.mlp()) | {"kind": torch.ones(2)}, "not a saved hold"),
        (lambda: state_of(s.mlp()) | {"version": 0}, "not a saved hold"),
    ],
)
def test_a_wrong_state_changes_nothing(make, message):
    model = s.mlp()
    start = s.values(model)
    with gw.ablate(model, s.region()) as hold:
        ablated = s.values(model)
        with pytest.raises(gw.GradwireError, match=message):
            hold.load_state_dict(make())
        s.assert_same(model, ablated)
    s.assert_same(model, start)
