import torch
from torch.utils.checkpoint import checkpoint

from gradwire.core.private.saved import checkpoint_hooks


def test_both_runs_of_a_checkpoint_have_hooks_that_pack_any_tensor():
    packed, x = [], torch.ones(1, requires_grad=True)

    def stretch(x):
        pack, unpack = checkpoint_hooks()
        packed.append((unpack, pack(x * 7)))
        return x.sin()

    checkpoint(stretch, x, use_reentrant=False).backward(retain_graph=True)
    (unpack, handle), _ = packed
    assert unpack(handle) == 7


def test_other_hooks_are_not_a_checkpoints():
    assert checkpoint_hooks() is None
    with torch.autograd.graph.save_on_cpu():
        assert checkpoint_hooks() is None
