import copy
import pickle

import pytest
from torch import nn

from gradwire.core.plain import lift, overlay


@pytest.mark.parametrize(
    "make", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_have_what_was_replaced_and_nothing_else(make):
    module = nn.ReLU()
    before = dict(vars(module))
    overlay(module, "inplace", "ours")
    overlay(module, "extra", lambda: None)
    assert vars(make(module)) == before and module.inplace == "ours"


def test_a_class_with_its_own_deepcopy_is_copied_plain():
    module = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    names = set(vars(module))
    overlay(module, "extra", 1)
    first, second = copy.deepcopy([module, module])
    assert first is second and set(vars(first)) == names and first.weight == module.weight


def test_lifting_the_last_attribute_leaves_no_trace():
    module = nn.ReLU()
    before = dict(vars(module))
    overlay(module, "inplace", 1)
    overlay(module, "inplace", 2)
    overlay(module, "extra", 3)
    lift(module, "inplace")
    assert module.inplace is False and not hasattr(copy.copy(module), "extra")
    lift(module, "extra")
    assert vars(module) == before


def test_what_the_user_sets_on_top_stays():
    module = nn.ReLU()
    overlay(module, "inplace", 1)
    module.inplace = "theirs"
    assert copy.deepcopy(module).inplace == "theirs"
    lift(module, "inplace")
    assert module.inplace == "theirs"
