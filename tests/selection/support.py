"""Regions as plain masks by name."""

import torch

from gradwire.selection import resolve
from tests.support import DEVICE


def masks(model, region):
    return {
        slot.name: cover.mask().to(DEVICE).expand(cover.shape)
        for slot, cover in resolve(model, region).items()
    }


@torch.no_grad()
def zero(model, region):
    for name, mask in masks(model, region).items():
        model.get_parameter(name)[mask] = 0


@torch.no_grad()
def randomize(model):
    """Leave no bias or adapter at zero, where a missing entry would go unnoticed."""
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    return model.double().eval()


def assert_masks(model, region, expected):
    found = masks(model, region)
    expected = {name: mask for name, mask in expected.items() if mask.any()}
    assert found.keys() == expected.keys()
    for name, mask in expected.items():
        assert torch.equal(found[name], mask), name
