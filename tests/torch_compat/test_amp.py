import torch

from gradwire.torch_compat.amp import scale_of, start_scaler


def test_the_scale_is_live():
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert scale_of(scaler) is None
    start_scaler(scaler)
    scale = scale_of(scaler)
    assert scale == 8
    scaler.update(new_scale=2.0)
    assert scale == scaler.get_scale() == 2


def test_a_disabled_scaler_has_none():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    start_scaler(scaler)
    assert scale_of(scaler) is None and scale_of(None) is None
