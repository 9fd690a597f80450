"""Make a call fail at each of its ops, or at each of gradwire's lines, in turn."""

import itertools
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire as gw

SOURCE = Path(gw.__file__).parent


class FailingOp(TorchDispatchMode):
    """Run out of memory in the op with this number."""

    error = torch.OutOfMemoryError

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.left -= function.namespace != "profiler"
        if self.left == -1 and function.namespace != "profiler":
            raise self.error("injected")
        return function(*args, **(kwargs or {}))


class Interrupt(KeyboardInterrupt):
    pass


def in_source(frame):
    return frame.f_code.co_filename.startswith(str(SOURCE))


def is_done(frame):
    """Whether a frame returns a finished result. Ctrl-C there is as if it came after the call."""
    makes_handle = isinstance(frame.f_locals.get("self"), gw.Handle)
    return not in_source(frame.f_back) or (frame.f_code.co_name == "__init__" and makes_handle)


@contextmanager
def interrupting(number):
    """Press Ctrl-C on entering or leaving the function of gradwire's with this number."""
    left = number

    def profile(frame, event, argument):
        nonlocal left
        code = frame.f_code
        is_generator = code.co_flags & 0x20  # it may be closed by the garbage collector
        if not is_generator and (event == "call" or (event == "return" and not is_done(frame))):
            left -= in_source(frame)
            if left < 0:
                raise Interrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        torch.set_grad_enabled(True)


def each_failure(prepare, inject=FailingOp, every=1):
    """Yield `context` after each way in which `call` fails, for `call, context = prepare()`."""
    for number in itertools.count(0, every):
        call, context = prepare()
        try:
            with inject(number):
                result = call()
        except (torch.OutOfMemoryError, Interrupt):
            yield context
        else:
            if isinstance(result, gw.Handle):
                result.remove()
            assert number, "nothing was injected"
            return
