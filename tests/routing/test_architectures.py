import pytest

from tests.routing.reference import check, check_silence
from tests.routing.zoo import ZOO, B

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("kind", "real"), [("whole", False), ("units", True)])
@pytest.mark.parametrize("name", ZOO)
def test_equals_one_backward_per_region(name, kind, real):
    model, losses, options = ZOO[name]()
    check(model, losses, B, kind, real, **options)


@pytest.mark.parametrize("name", ZOO)
def test_silence_equals_a_copy_with_zeros(name):
    model, losses, options = ZOO[name]()
    check_silence(model.eval(), losses, B, "entries", **options)
