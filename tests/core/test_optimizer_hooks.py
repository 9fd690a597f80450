import contextlib
import copy

import pytest
import torch
from torch import nn, optim

import gradwire as gw
from gradwire.core.entry_mask import EntryMask
from gradwire.core.optimizer_hooks import keep_still

MASK = torch.tensor([[True, False, True], [False, False, True]])
COVERS = {
    "whole": EntryMask((2, 3)),
    "columns": EntryMask((2, 3), 1, MASK[0]),
    "entries": EntryMask((2, 3), None, MASK),
}
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, lr=0.1, weight_decay=0.1, amsgrad=True),
    "fused adamw": lambda p: optim.AdamW(p, lr=0.1, fused=True),
    "muon": lambda p: optim.Muon(p, lr=0.1),
    "lbfgs": lambda p: optim.LBFGS(p, lr=0.1, max_iter=2),
}


@contextlib.contextmanager
def still(idle):
    undo = keep_still(idle)
    yield
    undo()


def step(layer, optimizer, log=None):
    def closure():
        optimizer.zero_grad()
        (loss := (layer.weight - 3).pow(4).mean()).backward()
        if log is not None:
            log.append("closure")
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("form", COVERS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_entries_and_their_state_stay(kind, form):
    layer, cover = nn.Linear(3, 2, bias=False), COVERS[form]
    weight, mask = layer.weight, cover.mask().expand(2, 3)
    step(layer, optimizer := OPTIMIZERS[kind](layer.parameters()))
    before = {"weight": weight.detach().clone(), **copy.deepcopy(optimizer.state[weight])}
    with still(lambda ids: [(weight, cover)]):
        step(layer, optimizer)
    for key, value in {"weight": weight, **optimizer.state[weight]}.items():
        if getattr(value, "shape", None) == (2, 3):
            assert torch.equal(value == before[key], mask), key
    assert weight.grad is not None
    step(layer, optimizer)
    assert (weight != before["weight"]).all()


def test_state_made_in_that_step_starts_at_zero():
    layer = nn.Linear(3, 2, bias=False)
    with still(lambda ids: [(layer.weight, COVERS["entries"])]):
        step(layer, optimizer := OPTIMIZERS["adam"](layer.parameters()))
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        assert torch.equal(optimizer.state[layer.weight][key] == 0, MASK)


def test_idle_is_asked_after_the_closure():
    layer, log = nn.Linear(3, 2, bias=False), []
    optimizer, ids = OPTIMIZERS["sgd"](layer.parameters()), {id(layer.weight)}
    with still(lambda i: log.append(("idle", i)) or []):
        step(layer, optimizer, log)
    step(layer, optimizer, log)
    assert log == ["closure", ("idle", ids), "closure"]


def test_with_holds():
    layer = nn.Linear(3, 2, bias=False)
    step(layer, optimizer := OPTIMIZERS["adam"](layer.parameters()))
    start = layer.weight.detach().clone()
    with (
        still(lambda ids: [(layer.weight, COVERS["entries"])]),
        gw.prune(layer, gw.in_features("", 0)),
        gw.freeze(layer, gw.out_features("", 0)),
    ):
        step(layer, optimizer)
    assert not layer.weight[:, 0].any()
    assert (layer.weight == start)[:, 1:].tolist() == [[True, True], [False, True]]
