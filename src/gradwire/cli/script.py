"""Run a file as `python file` does.

`runpy` takes `__main__` away again before exit handlers run, and leaves its own frames in
tracebacks.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType


def run(source: bytes, argv: list[str]) -> None:
    """Make the script the process's main program. Its exceptions propagate."""
    path = os.path.abspath(argv[0])
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"], sys.argv = main, list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        # Given bytes, `compile` reads the encoding from a BOM or a coding line.
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        below = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(below), below)
        # The interpreter sets the exit status: 1, or death by SIGINT after Ctrl-C.
        sys.excepthook = lambda *_: None
        raise


@contextlib.contextmanager
def keep_interrupt_status() -> Iterator[None]:
    """Let an exit handler import without losing the exit status of Ctrl-C.

    CPython 3.11 exits by SIGINT only if the last source text that it ran was interrupted.
    `namedtuple` and `dataclass` call `exec`, which resets that, so interrupt one more `exec`.
    """
    try:
        yield
    finally:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
