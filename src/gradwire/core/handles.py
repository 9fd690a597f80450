"""The handle that everything attached returns."""

from contextlib import ExitStack
from typing import Self


class Handle:
    """Active from its creation until `remove()` or the end of its `with` block."""

    def __init__(self) -> None:
        # Subclasses push a callback for each thing that they attach.
        self._undo = ExitStack()
        self._active = True

    @property
    def active(self) -> bool:
        """Whether the handle is still attached."""
        return self._active

    def remove(self) -> None:
        """Detach from the model. Calling it again does nothing."""
        self._active = False
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
