"""Every feature under every stack, against plain autograd in one process."""

import pytest
import torch

from tests.routing.reference import compiled_routing
from tests.stacks.features import FEATURES, by_hand, start
from tests.stacks.stacks import STACKS, step


def cells():
    for name, stack in STACKS.items():
        for feature, features in FEATURES.items():
            marks = []
            if stack.device == "cuda":
                marks.append(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
            if stack.compiler and "routing" in features:
                marks.append(compiled_routing)
            if stack.compiler:
                marks.append(pytest.mark.slow)
            if stack.trainer or stack.compiler == "inductor":
                marks.append(pytest.mark.cpu)
            if stack.parallel:
                marks.append(pytest.mark.two_ranks)
            yield pytest.param(stack, features, marks=marks, id=f"{name}-{feature}")


@pytest.mark.parametrize(("stack", "features"), list(cells()))
def test_cell(stack, features):
    values, captured = step(stack, features)
    (changes, arriving), before = by_hand(features), start(features)
    tolerance = 1e-5 if stack.autocast is None else 4 * torch.finfo(stack.autocast).eps
    for key, change in changes.items():
        found = values[key] - before[key]
        assert (found - change).abs().max() <= tolerance * change.abs().max(), key
        assert torch.equal(found == 0, change == 0), key
    assert (captured is None) == (arriving is None)
    if arriving is not None:
        assert (captured - arriving).abs().max() <= tolerance * arriving.abs().max()
