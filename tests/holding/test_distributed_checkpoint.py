"""A run that resumes from `torch.distributed.checkpoint` equals an uninterrupted one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradwire as gw
from tests.holding import support as s

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

OPTIMIZERS = {
    "adamw": s.adamw,
    "nadam": lambda model: torch.optim.NAdam(model.parameters()),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
}


def save(folder, model, optimizer, **more):
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(states | more, checkpoint_id=folder)


def load(folder, model, optimizer, **more):
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(states | more, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
    )


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("taught", [0, 1], ids=["never taught", "taught"])
def test_hold_idle(make, taught, tmp_path):
    def train(model, optimizer, router, weights):
        for weight in weights:
            optimizer.zero_grad()
            with router.batch({"first": weight, "rest": 1}):
                s.loss_of(model).backward()
            optimizer.step()

    results = []
    for run in ("uninterrupted", "saving", "resumed"):
        optimizer = make(model := s.mlp(run == "resumed"))
        with gw.route(model, {"first": "0", "rest": gw.REST}, hold_idle=True) as router:
            if run == "resumed":
                load(tmp_path, model, optimizer)
            else:
                train(model, optimizer, router, [taught, 0])
            if run == "saving":
                save(tmp_path, model, optimizer)
            train(model, optimizer, router, [1, 0, 1])
        results.append(s.values(model))
        s.assert_same(model, results[0])


@s.HOLDS
def test_a_hold_whose_region_has_moved(hold, tmp_path):
    results = []
    for run in ("uninterrupted", "saving", "resumed"):
        optimizer = s.adamw(model := s.mlp(run == "resumed"))
        with hold(model, ["0.bias", gw.out_features("2", [1])]) as handle:
            if run == "resumed":
                load(tmp_path, model, optimizer, hold=handle)
            else:
                s.train(model, optimizer)
                handle.update(["0.bias", "2.bias", gw.in_features("0", [1])])
                s.train(model, optimizer)
            if run == "saving":
                save(tmp_path, model, optimizer, hold=handle)
            s.train(model, optimizer)
        s.train(model, optimizer)
        results.append(s.values(model))
        s.assert_same(model, results[0])


def test_a_state_that_was_loaded_in_part_is_refused(tmp_path):
    with gw.prune(s.mlp(), "0") as hold:
        dcp.save({"hold": hold.state_dict()}, checkpoint_id=tmp_path)
        hold.update("0.bias")
        dcp.load(states := {"hold": hold.state_dict()}, checkpoint_id=tmp_path)
        with pytest.raises(gw.GradwireError, match="only 1 of its 2 parameters"):
            hold.load_state_dict(states["hold"])
