import pytest

from tests.routing.reference import check, check_silence
from tests.routing.zoo import ZOO, B
from tests.support import slow_except

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("kind", "real"), [("whole", False), ("units", True)])
@pytest.mark.parametrize(
    "name",
    slow_except(
        ZOO, "transformers GPT-2", "transformers Llama", "nn.MultiheadAttention, time-major"
    ),
)
def test_equals_one_backward_per_region(name, kind, real):
    model, losses, options = ZOO[name]()
    check(model, losses, B, kind, real, **options)


@pytest.mark.parametrize(
    "name",
    slow_except(
        ZOO, "transformers GPT-2", "transformers Llama", "nn.MultiheadAttention, time-major"
    ),
)
def test_silence_equals_a_copy_with_zeros(name):
    model, losses, options = ZOO[name]()
    check_silence(model.eval(), losses, B, "entries", **options)
