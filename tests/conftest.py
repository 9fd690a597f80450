import os

import pytest
import torch

# The suite runs one process per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def pytest_configure():
    from hypothesis import HealthCheck, settings

    # GRADWIRE_FUZZ=100 runs every property test at a hundred times its usual size.
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=100 * int(os.environ.get("GRADWIRE_FUZZ", "1")),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
