"""Find the models of a running script, and watch each from its first call."""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire.core.errors import GradwireError
from gradwire.core.names import unwrap
from gradwire.core.plain import overlay
from gradwire.core.private.aliasing import after_backward
from gradwire.core.private.optimizers import uncompiled
from gradwire.core.private.tracing import inline_only, set_frame_compiler
from gradwire.edges.nests import find
from gradwire.watching import Report, Watcher, watch
from gradwire.watching.ledger import Ledger
from gradwire.watching.summary import summarize


def say(message: str) -> None:
    """Tell the user something that is not the script's own output."""
    if sys.__stderr__ is not None and not sys.__stderr__.closed:
        print(f"gradwire: {message}", file=sys.__stderr__, flush=True)


class Scout:
    """Stands in every module call for the rest of the process."""

    def __init__(self, every: int) -> None:
        self.every = every
        # Only ledgers are kept, so that the script can free a model that it is done with.
        self.ledgers: list[Ledger] = []
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._patch_calls()
        self._patch_scaler()
        register_optimizer_step_post_hook(
            uncompiled(lambda optimizer, *_: self._stepped(optimizer))
        )

    def reports(self) -> list[Report]:
        """Return a report for each model that has had a backward, or has a fault."""
        return [r for r in map(summarize, self.ledgers) if r.step is not None or r.findings]

    def _patch_calls(self) -> None:
        # A global forward hook would come too late for the module's own first call.
        plain: Callable[..., Any] = nn.Module.__call__

        @inline_only
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                compiler = set_frame_compiler(None)
                try:
                    if id(module) not in self.known and torch.is_grad_enabled():
                        self._meet(module)
                finally:
                    set_frame_compiler(compiler)
            return plain(module, *args, **kwargs)

        nn.Module.__call__ = call  # type: ignore[method-assign]

    def _patch_scaler(self) -> None:
        plain: Callable[..., Any] = torch.amp.GradScaler.scale

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = plain(scaler, outputs)
            # Only a backward that starts from a scaled loss is scaled: others may run in between.
            for loss in () if torch.compiler.is_dynamo_compiling() else find(scaled)[1]:
                if loss.grad_fn is not None and scaler.is_enabled():
                    loss.grad_fn.register_prehook(lambda _: self._scaled_by(scaler))
            return scaled

        torch.amp.GradScaler.scale = scale  # type: ignore[method-assign,assignment]

    def _scaled_by(self, scaler: torch.amp.GradScaler | None) -> None:
        for watcher in self.watchers:
            watcher.scaler = scaler
        if scaler is not None:
            after_backward(lambda: self._scaled_by(None))

    def _stepped(self, optimizer: Optimizer) -> None:
        """Find a model that is only ever called inside a compiled function."""
        if id(optimizer) in self.known:
            return
        self.known[id(optimizer)] = optimizer
        stepped = {id(p) for g in optimizer.param_groups for p in g["params"] if p.grad is not None}
        modules = [m for m in self.known.values() if isinstance(m, nn.Module)]
        if stepped - {id(p) for module in modules for p in module.parameters(recurse=False)}:
            for module in _modules():
                owns = any(id(p) in stepped for p in module.parameters(recurse=False))
                if owns and id(module) not in self.known:
                    self._meet(module)

    def _meet(self, module: nn.Module) -> None:
        trainable = [p.requires_grad for p in module.parameters()]
        if trainable and not any(trainable):  # it may be unfrozen later
            return
        watched = id(unwrap(module)) in self.known
        self.known[id(module)] = module
        if watched or not trainable:
            return
        root = _outermost(module, self.known)
        self.known.update({id(inner): inner for inner in root.modules()})
        try:
            if any(isinstance(m, nn.DataParallel) and m.device_ids[1:] for m in root.modules()):
                raise GradwireError("nn.DataParallel runs copies. Use DistributedDataParallel.")
            watcher = watch(root, every=self.every)
        except GradwireError as error:
            say(f"not watching {type(unwrap(root)).__name__}: {error}")
            return
        overlay(unwrap(root), "_gradwire_watcher", watcher)
        self.watchers.add(watcher)
        self.ledgers.append(watcher._ledger)


def _modules() -> list[nn.Module]:
    """List every module of the process that is through its `__init__`."""
    gc.collect()
    found = (item for item in gc.get_objects() if issubclass(type(item), nn.Module))
    return [module for module in found if hasattr(module, "training")]


def _outermost(module: nn.Module, known: weakref.WeakValueDictionary[int, Any]) -> nn.Module:
    """Climb to the model that a module is part of: a script may call only its parts."""
    parents = {id(child): m for m in _modules() if id(m) not in known for child in m.children()}
    while (parent := parents.pop(id(module), None)) is not None:
        module = parent
    return module
