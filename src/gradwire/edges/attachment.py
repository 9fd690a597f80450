"""A handle on selected modules, which says so when one of them never ran."""

import warnings
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from gradwire.core.errors import GradwireWarning
from gradwire.core.handles import Handle
from gradwire.core.names import describe, join, named_modules
from gradwire.edges.labels import Label

_LATE = (
    "It binds to a forward, so attach it before the forward, not between forward and backward. "
    "If you did, the model skipped that module, or used its weights without calling it."
)


class Entry:
    """One handle's part on one module."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.label = Label(name, module)
        self.ran = False


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def why_never_called(name: str, modules: dict[str, nn.Module]) -> str | None:
    """Explain why a module is known never to be called, and what to select instead."""
    parent, _, own = name.rpartition(".")
    if type(modules[name]).forward is nn.Module.forward and "forward" not in vars(modules[name]):
        return f"it has no forward. Select its children, as in {join(name, '*')!r}."
    attention = type(modules[parent]).forward is nn.MultiheadAttention.forward
    if attention and own == "out_proj":
        return f"MultiheadAttention uses its weights without calling it. Select {parent!r}."
    return None


class Attachment(Handle):
    """Warns of modules that cannot run as it attaches, and of those that did not as it ends."""

    def __init__(self, what: str, model: nn.Module, selected: dict[str, nn.Module]) -> None:
        super().__init__()
        self._what = what
        self._expected: list[Entry] = []
        self._alarm = ExitStack()
        self._undo.enter_context(self._alarm)
        modules = dict(named_modules(model))
        self._uncalled = {n: why for n in selected if (why := why_never_called(n, modules))}
        parents = {name.rpartition(".")[0] for name in selected if name}
        for name, why in self._uncalled.items():
            # In a broad selection, its parent or its children stand for it.
            if name not in parents and (not name or name.rpartition(".")[0] not in selected):
                self._warn(f"will never run on {describe(name, selected[name])}: {why}", 4)

    def _expect(self, entry: Entry) -> None:
        if entry.label.name not in self._uncalled:
            self._expected.append(entry)

    def _arm(self, model: nn.Module) -> None:
        """Warn in the next backward, if it comes before any forward: nobody may call `remove`."""
        modules, trained = dict(named_modules(model)), list[Tensor]()
        for entry in self._expected[:1] + self._expected[1:][-1:]:
            name = entry.label.name
            while not (near := _trained(modules[name])) and name:
                name = name.rpartition(".")[0]
            trained += near

        @unserializable_hook  # type: ignore[untyped-decorator]
        def ring(grad: Tensor) -> None:
            self._alarm.close()
            if not any(entry.ran for entry in self._expected):
                self._report(2)

        for parameter in trained[:1] + trained[1:][-1:]:
            self._alarm.callback(parameter.register_hook(ring).remove)

    def _report(self, stacklevel: int) -> None:
        idle = [str(e.label) for e in self._expected if not e.ran]
        self._expected = []
        if idle:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            self._warn(f"never ran on {', '.join(idle[:3])}{more}. {_LATE}", stacklevel + 1)

    def _warn(self, message: str, stacklevel: int) -> None:
        warnings.warn(f"This {self._what} {message}", GradwireWarning, stacklevel=stacklevel + 1)

    def remove(self) -> None:
        """Detach from the model. Forwards that have run keep their edges until their backward."""
        super().remove()
        self._report(2)

    def __exit__(self, *exc_info: Any) -> None:
        super().remove()
        if exc_info[0] is not None:
            self._expected = []
        self._report(2)
