"""An output's entries are those that it depends on; an input's, those that it affects."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import gradwire as gw
from gradwire.selection import resolve
from tests.selection.support import assert_masks, masks, randomize


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(6, 4)


def lora(layer, **options):
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=["0"], **options)
    return inject_adapter_in_model(config, nn.Sequential(layer))[0].requires_grad_()


# (layer, the input's shape, whose axis 1 has the features)
LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (3, 4)),
    "hf conv1d": (conv1d, (3, 4)),
    "conv": (lambda: nn.Conv1d(4, 6, 2), (3, 4, 5)),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), (3, 4, 3, 3)),
    "depthwise": (lambda: nn.Conv3d(4, 8, 1, groups=4), (3, 4, 2, 2, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 2), (3, 4, 3, 3)),
    "grouped transposed": (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), (3, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (3, 4, 2, 2)),
    "rms norm": (lambda: nn.RMSNorm(4), (3, 4)),
    "lora": (lambda: lora(nn.Linear(4, 6)), (3, 4)),
    "lora conv": (lambda: lora(nn.Conv2d(4, 6, 2)), (3, 4, 3, 3)),
}
NORMS = {
    "layer norm": (lambda: nn.LayerNorm(4), (3, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 2)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), (3, 4, 5)),
    "dora": (lambda: lora(nn.Linear(4, 6), use_dora=True), (3, 4)),
}


def reached(layer, output):
    parameters = dict(layer.named_parameters())
    grads = torch.autograd.grad(output, list(parameters.values()), torch.randn_like(output))
    return {name: grad != 0 for name, grad in zip(parameters, grads, strict=True)}


@pytest.mark.parametrize("name", LAYERS | NORMS)
def test_out_features(name):
    make, shape = (LAYERS | NORMS)[name]
    layer = randomize(make())
    expected = reached(layer, layer(torch.randn(shape).double())[:, [0, 3]])
    own = {key: mask for key, mask in expected.items() if "lora_A" not in key}
    assert_masks(layer, gw.out_features("", [0, 3]), own)


@pytest.mark.parametrize("name", LAYERS)
def test_in_features(name):
    make, shape = LAYERS[name]
    layer, x = randomize(make()), torch.zeros(shape).double()
    x[:, [0, 3]] = torch.randn_like(x[:, [0, 3]])
    expected = reached(layer, layer(x))
    own = {k: mask for k, mask in expected.items() if "bias" not in k and "lora_B" not in k}
    assert_masks(layer, gw.in_features("", [0, 3]), own)


@pytest.mark.parametrize("adapt", [lambda layer: layer, lora], ids=["plain", "lora"])
def test_embedding_rows_and_columns(adapt):
    layer = randomize(adapt(nn.Embedding(5, 3)))
    rows = reached(layer, layer(torch.tensor([1, 4])))
    assert_masks(layer, gw.in_features("", [1, 4]), {k: rows[k] for k in rows if "_B" not in k})
    column = reached(layer, layer(torch.arange(5))[:, 2])
    assert_masks(layer, gw.out_features("", 2), {k: column[k] for k in column if "_A" not in k})


def test_a_library_norm():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    assert masks(LlamaRMSNorm(3), gw.out_features("", 1))["weight"].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("compute", "real"),
    [
        (parametrizations.weight_norm, "0.parametrizations.weight.original0"),
        (nn.utils.spectral_norm, "0.weight_orig"),
        (lambda layer: prune.identity(layer, "weight"), "0.weight_orig"),
    ],
)
def test_a_computed_weight_is_refused_with_its_real_parameters(compute, real):
    with pytest.raises(gw.SelectionError, match=real):
        resolve(nn.Sequential(compute(nn.Linear(2, 2))), gw.out_features("0", 0))


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(2, 2), nn.LayerNorm((2, 2)), nn.LayerNorm(2, elementwise_affine=False), nn.ReLU()],
    ids=str,
)
def test_an_unknown_layer_is_refused(layer):
    with pytest.raises(gw.SelectionError, match=r"gw.entries"):
        resolve(layer, gw.out_features("", 0))


def test_a_container_points_to_its_layers():
    with pytest.raises(gw.SelectionError, match="inside it, such as '1'"):
        resolve(nn.Sequential(nn.ReLU(), nn.Linear(2, 2)), gw.in_features("", 0))
