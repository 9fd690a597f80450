import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support import gradients

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "domain_adaptation.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.7 * grad


def test_gradients_equal_a_hand_written_reversal_layer(example):
    model, batch = example["Network"]().eval(), example["BATCH"]
    images, unlabelled = torch.rand(2, batch, 3, 14, 14)
    labelled = example["Digits"](images, torch.randint(10, (batch,)))
    with model.critic.register_forward_pre_hook(lambda critic, args: Reversal.apply(*args)):
        example["both_losses"](model, labelled, unlabelled).backward()
    want = gradients(model, missing_as_zero=False, clear=True)
    example["backward"](model, labelled, unlabelled, 0.7)
    assert_close(gradients(model, missing_as_zero=False, clear=True), want, rtol=0, atol=0)


def test_a_short_run_learns_each_labelled_domain(example, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "curves.png"
    monkeypatch.setattr(sys, "argv", ["adapt", "--steps", "150", "--out", str(picture)])
    example["main"]()
    rows = re.findall(r"source: (\S+)  target: (\S+)", capsys.readouterr().out)
    control, reversal, ceiling = ([float(figure) for figure in row] for row in rows)
    assert min(control[0], reversal[0]) > 80 and ceiling[1] > control[1]
    assert picture.read_bytes().startswith(b"\x89PNG")
