import math
from pathlib import Path

import numpy as np
import pytest
import torch

import gradwire as gw
from gradwire.core import arguments as check

TENSOR = torch.full((3,), 7.25)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (check.check_flag, [True, False, np.True_], ["False", 1, None]),
        (check.check_int, [0, -3, np.int32(2)], [True, 1.0, "1", 10**5000]),
        (check.check_number, [1, -0.5, np.float32(2)], [True, math.nan, math.inf, 10**5000, 1j]),
        (check.check_name, ["a"], ["", 1, b"a"]),
        (check.check_callable, [len], [None, "len"]),
        (check.check_path, [Path("a")], ["", "a\0", 1, None]),
    ],
)
def test_a_check_returns_good_values_and_names_bad_ones(function, good, bad):
    assert [function(value, "x") for value in good] == good
    for value in [*bad, TENSOR, [TENSOR], {"a": TENSOR}]:
        with pytest.raises(gw.RuleError, match=r"^x must be .{,90}\.$") as caught:
            function(value, "x", gw.RuleError)
        assert "7.25" not in str(caught.value)


def test_bounds():
    assert check.check_number(math.inf, "x", minimum=0, finite=False) == math.inf
    for function in (check.check_int, check.check_number):
        with pytest.raises(gw.GradwireError, match="at least 1, got 0"):
            function(0, "x", minimum=1)
