import contextlib
import os

import pytest
import torch

from tests import simulated_device
from tests.ranks import run_on_two_ranks

# TRL would report each new trainer to the Hub. `huggingface_hub` reads this as it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# The suite runs one process per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests make their tensors and models")


@pytest.fixture(autouse=True)
def device(request):
    """The device of this run. It is PyTorch's default device during each test."""
    name = request.config.getoption("device")
    with contextlib.nullcontext() if name == "cpu" else torch.device(name):
        yield name


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("cpu")]


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def _rank_outcomes(tmp_path_factory):
    """A folder that all xdist workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "ranks"
    folder.mkdir(exist_ok=True)
    return folder


def pytest_itemcollected(item):
    if item.get_closest_marker("two_ranks"):
        item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.cpu)
        item.fixturenames = [*item.fixturenames, "_rank_outcomes"]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("two_ranks"):
        return None
    run_on_two_ranks(pyfuncitem, pyfuncitem.funcargs["_rank_outcomes"])
    return True


def pytest_configure(config):
    from hypothesis import HealthCheck, settings

    if config.getoption("device") == simulated_device.NAME:
        simulated_device.register()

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
