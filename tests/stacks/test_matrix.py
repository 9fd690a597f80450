"""Every feature under every stack, against plain autograd in one process."""

import functools
import re
from pathlib import Path

import pytest
import torch

from tests.ranks import on_two_ranks
from tests.routing.reference import COMPILES
from tests.stacks.features import FEATURES, by_hand, start
from tests.stacks.stacks import STACKS, step


def _runs(stack, features):
    return COMPILES or not (stack.compiler and "routing" in features)


def parallel_steps():
    return {
        (name, feature): step(stack, FEATURES[feature])
        for name, stack in STACKS.items()
        if stack.parallel
        for feature in FEATURES
        if _runs(stack, FEATURES[feature])
    }


ranks = functools.cache(lambda: on_two_ranks(parallel_steps))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", STACKS)
def test_cell(name, feature):
    stack, features = STACKS[name], FEATURES[feature]
    if stack.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if not _runs(stack, features):
        pytest.skip("compiled routing needs torch 2.13")
    results = [r[name, feature] for r in ranks()] if stack.parallel else [step(stack, features)]
    (changes, arriving), before = by_hand(features), start(features)
    tolerance = 1e-5 if stack.autocast is None else 4 * torch.finfo(stack.autocast).eps
    for values, captured in results:
        for key, change in changes.items():
            found = values[key] - before[key]
            assert (found - change).abs().max() <= tolerance * change.abs().max(), key
            assert torch.equal(found == 0, change == 0), key
        assert (captured is None) == (arriving is None)
        if arriving is not None:
            assert (captured - arriving).abs().max() <= tolerance * arriving.abs().max()


def test_the_manual_shows_this_table():
    page = (Path(__file__).parents[2] / "docs" / "stacks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*) \|$", page, re.MULTILINE)
    wanted = [
        " | ".join([name, *["untested" if stack.device == "cuda" else "exact"] * len(FEATURES)])
        for name, stack in STACKS.items()
    ]
    assert rows[: len(wanted) + 1] == [" | ".join(["stack", *FEATURES]), *wanted]
