import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "needs", "extra"),
    [
        ("transformers.library", "transformers", "transformers"),
        ("lightning", "lightning.pytorch", "lightning"),
    ],
)
def test_a_missing_library_names_its_extra(module, needs, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, needs, None)
    monkeypatch.delitem(sys.modules, f"gradwire.integrations.{module}", raising=False)
    with pytest.raises(ImportError, match=f"its '{extra}' extra"):
        importlib.import_module(f"gradwire.integrations.{module}")
