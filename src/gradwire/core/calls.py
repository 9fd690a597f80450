"""The one way into a module's calls: an instance-level `forward` that runs interceptors.

Unlike a pair of hooks, an interceptor keeps its state in locals, so threads and nested calls
cannot mix it up and `finally` runs on Ctrl-C. It also leaves `nn.Module`'s fast call path on,
and makes `torch.compile` recompile when it comes or goes.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from gradwire.core.errors import GradwireError
from gradwire.core.instance_attributes import set_attribute
from gradwire.torch_compat.hf_trainer import forward_before_autocast
from gradwire.torch_compat.patching import Undo, patch_lock

Proceed = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Interceptor = Callable[[Proceed, tuple[Any, ...], dict[str, Any]], Any]
"""`interceptor(proceed, args, kwargs)` calls `proceed(args, kwargs)` and returns the output."""

_CHAIN = "_gradwire_chain"
_BEFORE_SCRIPT = "__prepare_scriptable__"


class Depth(IntEnum):
    """The order of interceptors around a module's `forward`, outermost first."""

    HOLDS = -1
    ROUTING = 0
    CAPTURE = 1
    HOOKS = 2
    RULES = 3
    BACKWARD_RULES = 4
    STRAIGHT_THROUGH = 5
    OPS = 6
    OUTPUTS_FOR_PARAMS = 7  # innermost, since it may replace the forward or run it twice


class _Chain:
    """A module's interceptors, and the `forward` that they surround."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.entries: list[tuple[int, Interceptor]] = []
        self.run: Proceed = self.call
        self.replaced = vars(module).get("forward")
        """Another library's `forward` on this instance, if there was one."""
        self.forward = _forward_for(self)
        self.unwrapped = forward_before_autocast(module)
        """What accelerate's `unwrap_model` means to put back, if it has wrapped `forward`."""
        if self.unwrapped is not None:
            vars(self.forward.__func__)["__wrapped__"] = _forward_after_unwrapping(self)
        self.patches = [
            set_attribute(module, _CHAIN, self),
            set_attribute(module, _BEFORE_SCRIPT, self.refuse_script),
            set_attribute(module, "forward", self.forward),
        ]

    def follow_unwrapping(self) -> None:
        """If accelerate has taken its wrapper off, surround what that wrapper surrounded."""
        attributes, own = vars(self.module), vars(self.forward.__func__)
        with patch_lock():
            bound = getattr(attributes.get("forward"), "__func__", None)
            if bound is None or bound is not own.get("__wrapped__"):
                return
            del own["__wrapped__"]
            attributes["forward"] = self.replaced = self.unwrapped
            if self.patches:
                attributes["forward"] = self.forward  # so that the patch can be undone
                self.patches.pop()()
                attributes["forward"] = self.replaced
                self.patches.append(set_attribute(self.module, "forward", self.forward))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        # Looked up each time: lazy modules, parametrizations and FSDP change the class.
        return type(self.module).forward(self.module, *args, **kwargs)

    def refuse_script(self) -> None:
        raise GradwireError(
            f"torch.jit.script cannot compile a {type(self.module).__name__} that gradwire is "
            "attached to. Script a deep copy, which is plain, or use torch.compile."
        )

    def link(self) -> None:
        """Nest the interceptors once, so that a call needs no loop."""
        run: Proceed = self.call
        for _, interceptor in reversed(self.entries):
            run = functools.partial(interceptor, run)
        self.run = run


BOUNDARY = _Chain.call.__code__
"""On the stack, this code separates a module's own forward from whatever called the module."""


@functools.cache
def _code_for(kind: str, code: types.CodeType) -> types.CodeType:
    # Dynamo caches and limits compilations per code object, so each class gets its own.
    return code.replace(co_name=f"{kind}_forward")


def _forward_for(chain: _Chain) -> types.MethodType:
    # Not `patching.wrap`: this runs in every module call, and that would add Python frames.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is not chain.module:  # a copy, reached through another library's wrapper
            return type(self).forward(self, *args, **kwargs)
        return chain.run(args, kwargs)

    forward.__code__ = _code_for(type(chain.module).__qualname__, forward.__code__)
    # Trainers read the signature to choose which columns to pass.
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(chain.module.forward)
        first = inspect.Parameter("module_", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(
            parameters=[first, *signature.parameters.values()]
        )
    return types.MethodType(forward, chain.module)


def _forward_after_unwrapping(chain: _Chain) -> Callable[..., Any]:
    """Return a function that accelerate can bind in place of `forward`, and lose no interceptor."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        chain.follow_unwrapping()
        return chain.forward.__func__(self, *args, **kwargs)

    vars(forward).update(vars(chain.forward.__func__))  # the signature
    return forward


def intercept(module: nn.Module, interceptor: Interceptor, depth: int) -> Undo:
    """Run `interceptor` around each call of `module.forward`, and return what undoes that.

    At one depth, a later interceptor runs inside an earlier one. A call in progress keeps the
    interceptors that it started with.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise GradwireError(
            f"{module.original_name} is TorchScript, whose calls gradwire cannot see. "
            "Attach to the eager model, or use torch.compile."
        )
    entry = (depth, interceptor)
    with patch_lock():
        chain: _Chain = vars(module).get(_CHAIN) or _Chain(module)
        chain.entries = sorted([*chain.entries, entry], key=lambda e: e[0])
        chain.link()

    def undo() -> None:
        with patch_lock():
            chain.entries = [e for e in chain.entries if e is not entry]
            chain.link()
            chain.follow_unwrapping()
            while chain.patches and not chain.entries:
                chain.patches.pop()()

    return undo


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the `forward` that interceptors surround was set on the instance by someone else."""
    chain = vars(module).get(_CHAIN)
    return "forward" in vars(module) if chain is None else chain.replaced is not None
