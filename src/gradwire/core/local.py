"""What the current thread is in the middle of."""

import threading
from typing import Any


class _Local(threading.local):
    def __init__(self) -> None:
        self.followers: tuple[Any, ...] = ()
        """The routed batches that are open, outermost first."""


LOCAL = _Local()
