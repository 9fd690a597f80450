import gc
import os

import pytest
import torch

from tests import simulated_device
from tests.ranks import ranks_of, run_on_ranks

# TRL would report each new trainer to the Hub. `huggingface_hub` reads this as it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# These test trainers that are set to the CPU, other processes, or nothing that a device changes.
CPU_ONLY = {"cli", "examples", "integrations", "test_api.py", "test_docs.py", "test_install.py"}

# The suite runs one process per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests make their tensors and models")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("cpu")]


def pytest_collection_finish():
    # Each garbage collection would otherwise walk all that the libraries have made at import.
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    if config.getoption("device") != "cpu" and collection_path.name in CPU_ONLY:
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if torch.get_default_device().type == simulated_device.NAME and simulated_device.lacks(
            error
        ):
            pytest.skip(f"the simulated device lacks this: {str(error)[:60]}")
        raise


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
    if ranks_of(item):
        item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.cpu)
        item.fixturenames = [*item.fixturenames, "_rank_outcomes"]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not ranks_of(pyfuncitem):
        return None
    run_on_ranks(pyfuncitem, pyfuncitem.funcargs["_rank_outcomes"])
    return True


def pytest_configure(config):
    from hypothesis import HealthCheck, settings

    if config.getoption("device") == simulated_device.NAME:
        simulated_device.register()
    if config.getoption("device") != "cpu":
        torch.set_default_device(config.getoption("device"))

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
