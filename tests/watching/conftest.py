import pytest
import torch

from tests.watching.reference import squared


@pytest.fixture
def loss():
    return squared(torch.randn(64, 32))
