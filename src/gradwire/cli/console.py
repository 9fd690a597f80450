"""Write to the process's own output, whatever the script does to `sys.stdout` and `sys.stderr`."""

import contextlib
import io
import os
import sys
from typing import IO

from gradwire.watching import Report


class Console:
    """Keeps copies of the two file descriptors. Make it before the script runs."""

    def __init__(self) -> None:
        self._out, self._err = _duplicate(sys.__stdout__), _duplicate(sys.__stderr__)

    def notify(self, message: str) -> None:
        """Print a line to the standard error."""
        with contextlib.suppress(OSError):
            print(f"gradwire: {message}", file=self._err, flush=True)

    def show(self, reports: list[Report]) -> None:
        """Print the reports to the standard output, after all that the script has printed."""
        for stream in (sys.stdout, sys.__stdout__):
            with contextlib.suppress(Exception):  # it may be closed, detached, or any object
                stream.flush()  # type: ignore[union-attr]
        with contextlib.suppress(OSError):
            for report in reports:
                print(file=self._out)
                report.show(self._out)
            self._out.flush()


def _duplicate(stream: io.TextIOWrapper | None) -> IO[str]:
    if stream is None:
        return io.StringIO()
    descriptor = os.dup(stream.fileno())
    # It stays open until the process ends.
    return open(descriptor, "w", encoding=stream.encoding, errors="backslashreplace", closefd=False)
