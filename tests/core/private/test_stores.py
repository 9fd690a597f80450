import torch
from torch import nn

from gradwire.core.calls import intercept
from gradwire.core.private import stores
from gradwire.edges.nests import find


def test_pytorch_keeps_tensors_where_we_expect():
    norm, rnn = nn.BatchNorm1d(1), nn.RNN(1, 1)
    assert vars(norm)[stores.PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[stores.BUFFERS]["running_var"] is norm.running_var
    own = stores.own_attributes(rnn)
    assert "hidden_size" in own and find([vars(rnn)[name] for name in own]) == ([], [])


def test_a_recurrent_layer_can_be_given_other_weights_for_a_while():
    rnn, x = nn.RNN(1, 1, bias=False), torch.ones(1, 1)
    real, cache = rnn.weight_ih_l0, rnn._flat_weights
    vars(rnn)[stores.PARAMETERS]["weight_ih_l0"] = torch.zeros(1, 1)
    with stores.recached(rnn):
        during = rnn._flat_weights
        assert rnn(x)[0] == 0 and rnn._flat_weights is during  # it did not refresh them itself
    vars(rnn)[stores.PARAMETERS]["weight_ih_l0"] = real
    assert rnn(x)[0] == real.tanh() and rnn._flat_weights is cache


def test_traced_code_sees_stand_ins_and_the_module_keeps_its_own():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    before = list(layer.parameters())

    def run(x):
        return stores.swapped({layer: ()}, stores.PARAMETERS, lambda key, t: 2 * t, layer, (x,))

    assert torch.compile(run, backend="eager", fullgraph=True)(x) == 2 * layer(x)
    assert all(a is b for a, b in zip(before, layer.parameters(), strict=True))


def test_forward_hooks_are_awaited_only_when_they_will_run():
    class Asks(nn.Module):
        def forward(self):
            return stores.awaits_forward_hooks(self)

    module = Asks()
    assert not module()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert module()
    module.register_forward_hook(lambda *_: None)
    assert module() and not module.forward()


def test_another_librarys_forward_is_noticed():
    ours, theirs = nn.Identity(), nn.Identity()
    theirs.forward = torch.neg
    for _ in ("plain", "intercepted"):
        assert stores.forward_is_the_class_s(ours) and not stores.forward_is_the_class_s(theirs)
        for module in (ours, theirs):
            intercept(module, lambda proceed, *call: proceed(*call), 0)
