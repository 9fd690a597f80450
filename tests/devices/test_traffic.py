import pytest

from tests import simulated_device
from tests.devices.traffic import FEATURES, count_step
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != simulated_device.NAME, reason="see make test-device")


@pytest.mark.parametrize(
    ("feature", "kind"), [*((feature, "llama") for feature in FEATURES[1:]), ("route", "mixtral")]
)
def test_no_layer_waits_or_uploads(feature, kind):
    shallow, deep = (count_step(feature, layers, kind) for layers in (2, 6))
    assert deep["launches"] > shallow["launches"]
    assert (deep["waits"], deep["uploads"]) == (shallow["waits"], shallow["uploads"])


@pytest.mark.parametrize("feature", ["route", "isolate"])
@pytest.mark.parametrize(("flags_device", "added"), [("cpu", 0), (simulated_device.NAME, 1)])
def test_a_batch_waits_only_for_weights_that_are_on_the_device(feature, flags_device, added):
    found = count_step(feature, 2, flags_device=flags_device)
    assert found["waits"] == count_step("plain", 2)["waits"] + added
