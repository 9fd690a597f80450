"""Two gloo ranks. Only rank 0 watches: if watching communicated, the other would hang."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.watching.reference import Net, assert_figures, plain_gradients, squared


def block_wiring(self, x):
    def body(x):
        return self.down(self.act(self.up(x))) * self.gains[0]

    if self.reentrant is None:
        return x + body(x)
    return x + checkpoint(body, x, use_reentrant=self.reentrant)


def build():
    torch.manual_seed(0)
    blocks = [
        Net(
            block_wiring,
            up=nn.Linear(8, 16),
            act=nn.GELU(),
            down=nn.Linear(16, 8),
            gains=nn.ParameterList([torch.ones(8)]),
            reentrant=None,
        )
        for _ in range(2)
    ]
    return nn.Sequential(nn.Linear(8, 8), *blocks, nn.Linear(8, 2))


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def check(rank, wrap, *, watch_first=False, reentrant=None, hold=False, compiled=False):
    model = build()
    losses = [squared(x) for x in torch.randn(2, 32, 8)]
    expected, twin = plain_gradients(model, losses[0]), copy.deepcopy(model)
    for block in model[1:3]:
        block.reentrant = reentrant
        if compiled:
            block.compile(backend="aot_eager")
    watcher = gw.watch(model) if watch_first and rank == 0 else None
    wrapped = wrap(model)
    if rank == 0:
        watcher = watcher or gw.watch(wrapped)
    sum(loss(twin) / 2 for loss in losses).backward()
    if hold:
        gw.freeze(wrapped, gw.out_features("1.up", slice(0, 8)))
        for grad in (*expected["1.up", "param_grad"], *(p.grad for p in twin[1].up.parameters())):
            grad[:8] = 0
    for step in range(2):
        wrapped.zero_grad()
        losses[rank](wrapped).backward()
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            whole = mine.grad.full_tensor() if wrap is shard else mine.grad
            torch.testing.assert_close(whole, theirs.grad)
        if watcher:
            report = watcher.report()
            assert_figures(report, expected)
            assert (report.steps, report.findings) == (step + 1, [])

    def flat():
        return torch.cat(
            [(p.to_local() if wrap is shard else p).flatten() for p in model[3].parameters()]
        )

    old = flat()
    torch.optim.SGD(model.parameters(), 0.1).step()
    if watcher:
        ratio = ((flat() - old).norm() / old.norm()).item()
        assert watcher.report().layers["3"].update_ratio == pytest.approx(ratio, rel=1e-4)


@pytest.mark.two_ranks
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"watch_first": True},
        {"reentrant": False},
        {"reentrant": True},
        {"hold": True},
        {"compiled": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, shard])
def test_the_figures_are_the_ranks_own_without_communication(wrap, options):
    check(dist.get_rank(), wrap, **options)
