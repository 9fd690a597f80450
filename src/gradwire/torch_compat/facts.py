"""Refuse to go on if a private fact of PyTorch's no longer holds.

A name that has gone fails by itself. These checks are for changes that would otherwise be silent.
None of them runs a backward: that starts autograd's threads, which a later `fork` would miss.
"""

from collections.abc import Iterator
from types import CodeType

import torch

from gradwire.core.errors import GradwireError


def require_fact(holds: bool, fact: str) -> None:
    """Raise unless a fact holds. `fact` completes the sentence "gradwire assumes that"."""
    if not holds:
        raise GradwireError(
            f"gradwire assumes that {fact}, which is not true of torch {torch.__version__}. "
            "Upgrade gradwire, or install a torch that it was tested with (2.9.1 to 2.14)."
        )


def names_in(code: CodeType) -> Iterator[object]:
    """Yield the names and constants in some code, and in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from names_in(constant) if isinstance(constant, CodeType) else (constant,)
