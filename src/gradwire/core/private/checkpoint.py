"""Wrap both runs of an activation checkpoint.

PyTorch restores RNG and autocast for a recomputation, but has no public way to restore anything
else unless the model's own code passes a `context_fn`.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.utils import checkpoint

Rerun = Callable[[tuple[Any, ...]], AbstractContextManager[Any]]
Begin = Callable[[tuple[Any, ...], bool], tuple[AbstractContextManager[Any], Rerun]]


def _under(rerun: Rerun, function: Callable[..., Any], count: int) -> Callable[..., Any]:
    def recompute(*args: Any) -> Any:
        with rerun(args[len(args) - count :]):  # torch 2.9 puts the keyword arguments first
            return function(*args)

    return recompute


def patch(begin: Begin) -> Callable[[], None]:
    """Call `begin(args, reentrant)` as each checkpoint starts, and return what undoes that."""
    plain_hook: Any = checkpoint._checkpoint_hook
    function: Any = checkpoint.CheckpointFunction
    plain_forward = function.forward

    class Hook(plain_hook):  # type: ignore[misc]
        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            # The frame keeps its inputs behind saved-tensor hooks; the caller has them as given.
            args = sys._getframe(1).f_locals["args"]
            self.first_run, rerun = begin(args, False)
            frame.recompute_fn = _under(rerun, frame.recompute_fn, len(args))

        def __enter__(self) -> None:
            with ExitStack() as stack:
                stack.enter_context(self.first_run)
                super().__enter__()
                stack.push(super().__exit__)
                self.stack = stack.pop_all()

        def __exit__(self, *exc_info: Any) -> None:
            self.stack.__exit__(*exc_info)

    def forward(ctx: Any, run_function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        first_run, rerun = begin(args, True)
        with first_run:
            output = plain_forward(ctx, run_function, preserve_rng_state, *args)
        ctx.run_function = _under(rerun, run_function, len(args))
        return output

    vars(checkpoint)["_checkpoint_hook"] = Hook
    function.forward = staticmethod(forward)

    def undo() -> None:
        vars(checkpoint)["_checkpoint_hook"] = plain_hook
        function.forward = staticmethod(plain_forward)

    return undo
