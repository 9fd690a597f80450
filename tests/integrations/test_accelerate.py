"""A model that `accelerate` wraps for mixed precision, and unwraps again."""

import copy
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import gradwire as gw


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "order",
    [
        "prepare attach unwrap call remove call",
        "prepare attach unwrap remove call",
        "prepare attach remove unwrap call",
        "attach prepare unwrap call remove call",
    ],
)
@pytest.mark.filterwarnings("ignore:This rewrite never ran")
def test_unwrapping_takes_autocast_off_and_leaves_a_rule_on(order, accelerator):
    model, x, rule = nn.Linear(4, 4), torch.randn(2, 4), None
    expected = model(x)
    for action in order.split():
        if action == "prepare":
            assert not torch.equal(accelerator.prepare(model)(x), expected)
        elif action == "attach":
            rule = gw.rewrite(model, outputs=gw.rules.scale(3))
        elif action == "unwrap":
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)
            for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert torch.equal(clone(x), expected)
        elif action == "remove":
            rule.remove()
        else:
            model.zero_grad()
            (out := model(x)).sum().backward()
            assert torch.equal(out, expected)
            assert model.bias.grad.tolist() == [6 if rule.active else 2] * 4
    assert not any("gradwire" in name for name in vars(model))
