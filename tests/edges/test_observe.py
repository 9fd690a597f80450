import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire.edges.observe import observe


class Log:
    def __init__(self):
        self.outputs, self.arrived, self.sent = [], [], []

    def forward(self, outputs):
        self.outputs.append([t.detach().clone() for t in outputs])

    def grad_outputs(self, grads):
        self.arrived.append([g if g is None else g.clone() for g in grads])

    def grad_inputs(self, grads):
        self.sent.append([g if g is None else g.clone() for g in grads])


def watched(model):
    logs = {name: Log() for name, _ in model.named_modules()}
    undos = [observe(n, m, lambda n=n: logs[n]) for n, m in model.named_modules()]
    return logs, undos


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_sees_each_edge_of_an_in_place_model_once(reentrant):
    model = nn.Sequential(nn.Linear(3, 4), nn.Identity(), nn.ReLU(inplace=True), nn.Linear(4, 2))
    x = torch.randn(2, 5, 3, requires_grad=True)
    hidden = model[0](x)
    active = hidden.relu()
    want = torch.autograd.grad(model[3](active).square().sum(), [x, hidden, active])
    logs, undos = watched(model)
    y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    y.square().sum().backward()
    for undo in undos:
        undo()
    torch.testing.assert_close(x.grad, want[0])
    torch.testing.assert_close(logs["0"].outputs, [[hidden.detach()]])
    torch.testing.assert_close(logs["0"].sent, [[want[0]]])
    for name in "01":
        torch.testing.assert_close(logs[name].arrived, [[want[1]]])
    torch.testing.assert_close(logs["2"].sent, [[want[1]]])
    torch.testing.assert_close(logs["2"].arrived, [[want[2]]])
    assert all("forward" not in vars(m) for m in model.modules())


def test_several_outputs_arrive_together():
    lstm = nn.LSTM(3, 4)
    logs, _ = watched(lstm)
    output, (h, _c) = lstm(torch.randn(5, 2, 3))
    (output.sum() + 2 * h.sum()).backward()
    want = [torch.ones_like(output), torch.full_like(h, 2), None]
    torch.testing.assert_close(logs[""].arrived, [want])
    assert logs[""].sent == []


def test_frozen_parts_stay_frozen_and_no_grad_is_not_seen():
    layer = nn.Linear(2, 2).requires_grad_(False)
    logs, _ = watched(layer)
    assert not layer(torch.ones(2)).requires_grad
    with torch.no_grad():
        layer(torch.ones(2))
    assert len(logs[""].outputs) == 1


def test_aliasing_that_rules_refuse_is_left_to_autograd():
    skip = nn.Identity()
    watched(skip)
    x = torch.tensor([1.0, -1.0], requires_grad=True)
    h = x * 1
    y = skip(h)
    h.relu_()
    (2 * y + h).sum().backward()
    assert x.grad.tolist() == [3, 0]
