"""Imitate a later PyTorch in which a private fact has changed."""

import subprocess
import sys

import pytest

CHANGES = {
    "checkpoint": (
        "del torch.utils.checkpoint._checkpoint_hook",
        "gw.rewrite(model, outputs=gw.rules.reverse())",
    ),
    "checkpoint, renamed inside": (
        "del torch.utils.checkpoint.CheckpointFunction.forward\n"
        "del torch.utils.checkpoint.CheckpointFunction.backward",
        "gw.capture(model)",
    ),
    "engine": ("del torch.autograd._engine_run_backward", "gw.route(model, {'all': gw.REST})"),
    "step": (
        "torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: step)",
        "gw.freeze(model, gw.out_features('', [0]))",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_the_first_use_raises_and_leaves_the_model_plain(change):
    script = f"""
import torch, torch.utils.checkpoint, gradwire as gw
model = torch.nn.Linear(2, 2)
{CHANGES[change][0]}
try:
    {CHANGES[change][1]}
except gw.GradwireError as error:
    print(error, "forward" in vars(model))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "gradwire assumes that" in run.stdout
    assert run.stdout.endswith("False\n")
