"""Find the models of a running script, and watch each from its first call."""

import gc
import sys
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradwire.core.containers import find_tensors
from gradwire.core.errors import GradwireError
from gradwire.core.instance_attributes import set_attribute
from gradwire.core.names import unwrap
from gradwire.core.optimizer_hooks import observe_steps
from gradwire.torch_compat.autograd import after_backward
from gradwire.torch_compat.dynamo import inline_only, set_frame_compiler
from gradwire.torch_compat.patching import Patch, replace
from gradwire.watching import Report, Watcher, watch
from gradwire.watching.history import History
from gradwire.watching.summary import summarize


def notify(message: str) -> None:
    """Print to the real stderr, whatever the script has done to `sys.stderr`."""
    if sys.__stderr__ is not None and not sys.__stderr__.closed:
        print(f"gradwire: {message}", file=sys.__stderr__, flush=True)


class ModelDiscovery:
    """Patches `nn.Module.__call__` for the rest of the process, and watches each new model."""

    def __init__(self, every: int) -> None:
        self.every = every
        # Only histories are kept, so that the script can free a model that it is done with.
        self.histories: list[History] = []
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.known: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        """The modules and optimizers that need no further look, by `id`."""
        # Dynamo traces both of these, so they cannot go through `patching.wrap`.
        replace(nn.Module, "__call__", self._make_call, key=self)
        replace(torch.amp.GradScaler, "scale", self._make_scale, key=self)
        observe_steps(self)

    def reports(self) -> list[Report]:
        """Return a report for each model that has had a backward, or has a fault."""
        return [r for r in map(summarize, self.histories) if r.step is not None or r.findings]

    def _make_call(self, patch: Patch) -> Callable[..., Any]:
        """Return a new `nn.Module.__call__`. A global hook would miss a module's first call."""

        @inline_only
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                compiler = set_frame_compiler(None)
                try:
                    if id(module) not in self.known and torch.is_grad_enabled():
                        self._watch_model_of(module)
                finally:
                    set_frame_compiler(compiler)
            return patch.found(module, *args, **kwargs)

        return call

    def _make_scale(self, patch: Patch) -> Callable[..., Any]:
        """Return a new `GradScaler.scale`, which tells the watchers of the scale."""

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = patch.found(scaler, outputs)
            # Only a backward that starts from a scaled loss is scaled: others may run in between.
            for loss in () if torch.compiler.is_dynamo_compiling() else find_tensors(scaled)[1]:
                if loss.grad_fn is not None and scaler.is_enabled():
                    loss.grad_fn.register_prehook(lambda _: self._set_scaler(scaler))
            return scaled

        return scale

    def _set_scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        for watcher in self.watchers:
            watcher.scaler = scaler
        if scaler is not None:
            after_backward(lambda: self._set_scaler(None))

    def before_update(self, optimizer: Optimizer) -> None:
        """Do nothing: a model that is found now would have no watched backward yet."""

    def after_step(self, optimizer: Optimizer) -> None:
        """Find a model that is only ever called inside a compiled function."""
        if id(optimizer) in self.known:
            return
        self.known[id(optimizer)] = optimizer
        stepped = {id(p) for g in optimizer.param_groups for p in g["params"] if p.grad is not None}
        modules = [m for m in self.known.values() if isinstance(m, nn.Module)]
        if stepped - {id(p) for module in modules for p in module.parameters(recurse=False)}:
            for module in _all_modules():
                owns = any(id(p) in stepped for p in module.parameters(recurse=False))
                if owns and id(module) not in self.known:
                    self._watch_model_of(module)

    def _watch_model_of(self, module: nn.Module) -> None:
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
            notify(f"not watching {type(unwrap(root)).__name__}: {error}")
            return
        # The model keeps its watcher alive, so that both are freed together.
        set_attribute(unwrap(root), "_gradwire_watcher", watcher)
        self.watchers.add(watcher)
        self.histories.append(watcher._history)


def _all_modules() -> list[nn.Module]:
    """List every initialized module of the process.

    Neither a module nor a parameter knows its owner, so only the garbage collector can find that.
    """
    gc.collect()
    found = (item for item in gc.get_objects() if issubclass(type(item), nn.Module))
    return [module for module in found if hasattr(module, "training")]


def _outermost(module: nn.Module, known: Container[int]) -> nn.Module:
    """Climb to the model that a module is part of: a script may call only its parts."""
    parents = {id(child): m for m in _all_modules() if id(m) not in known for child in m.children()}
    while (parent := parents.pop(id(module), None)) is not None:
        module = parent
    return module
