"""Load an example in this process, so that each test need not import torch again."""

import importlib
from pathlib import Path


def load(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module(name)


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")
