import json

import pytest

import gradwire as gw
from gradwire.core.extras import require


def test_returns_the_module():
    assert require("json", "watch") is json


@pytest.mark.parametrize("kind", [gw.GradwireError, ImportError])
def test_a_missing_package_names_the_extra(kind):
    with pytest.raises(kind, match=r"not_installed_anywhere.*\[watch\]"):
        require("not_installed_anywhere", "watch")
