"""A handle on selected modules, which warns if one of them never ran."""

import warnings
from contextlib import ExitStack

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from gradwire.core.errors import GradwireWarning
from gradwire.core.handles import Handle
from gradwire.core.names import describe, join, named_modules
from gradwire.module_io.call_handler import ModuleLabel

_ATTACHED_LATE = (
    "It binds to a forward, so attach it before the forward, not between forward and backward. "
    "If you did, the model skipped that module, or used its weights without calling it."
)


class AttachedModule:
    """One module of one handle, and whether it has run since it was attached."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.label = ModuleLabel(name, module)
        self.ran = False


class Attachment(Handle):
    """Warns at once of modules that can never run, and on removal of those that did not."""

    def __init__(self, feature: str, model: nn.Module, selected: dict[str, nn.Module]) -> None:
        super().__init__()
        self._feature = feature
        self._expected: list[AttachedModule] = []
        self._parameter_hooks = self._undo.enter_context(ExitStack())
        modules = dict(named_modules(model))
        self._never_called = {n: why for n in selected if (why := _why_never_called(n, modules))}
        parents = {name.rpartition(".")[0] for name in selected if name}
        for name, why in self._never_called.items():
            # A broad selection needs no warning: it also has the module's parent or children.
            if name not in parents and (not name or name.rpartition(".")[0] not in selected):
                self._warn(f"will never run on {describe(name, selected[name])}: {why}", 4)

    def _expect_call(self, attached: AttachedModule) -> None:
        if attached.label.name not in self._never_called:
            self._expected.append(attached)

    def _warn_if_backward_comes_first(self, model: nn.Module) -> None:
        """Warn in the next backward if no module has run by then. `remove` may never be called.

        To notice that backward, hook one parameter near each end of the selection.
        """
        modules, nearby = dict(named_modules(model)), list[Tensor]()
        for attached in self._expected[:1] + self._expected[1:][-1:]:
            name = attached.label.name
            while not (trainable := _trainable(modules[name])) and name:
                name = name.rpartition(".")[0]
            nearby += trainable

        @unserializable_hook  # type: ignore[untyped-decorator]
        def on_backward(grad: Tensor) -> None:
            self._parameter_hooks.close()
            if not any(attached.ran for attached in self._expected):
                self._warn_of_idle_modules(2)
            self._warn_of_no_effect(2)

        for parameter in nearby[:1] + nearby[1:][-1:]:
            self._parameter_hooks.callback(parameter.register_hook(on_backward).remove)

    def _warn_of_no_effect(self, stacklevel: int) -> None:
        """Warn if the modules have run, and yet the handle can do nothing."""

    def _warn_of_idle_modules(self, stacklevel: int) -> None:
        self._warn_of_no_effect(stacklevel + 1)
        idle = [str(attached.label) for attached in self._expected if not attached.ran]
        self._expected = []
        if idle:
            names = ", ".join(idle[:3]) + (f" and {len(idle) - 3} more" if len(idle) > 3 else "")
            self._warn(f"never ran on {names}. {_ATTACHED_LATE}", stacklevel + 1)

    def _warn(self, message: str, stacklevel: int) -> None:
        warnings.warn(f"This {self._feature} {message}", GradwireWarning, stacklevel=stacklevel + 1)

    def remove(self) -> None:
        """Detach from the model. Forwards that have already run still use it in their backward."""
        super().remove()
        self._warn_of_idle_modules(2)

    def __exit__(self, *exc_info: object) -> None:
        super().remove()
        if exc_info[0] is None:
            self._warn_of_idle_modules(2)
        self._expected = []


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def _why_never_called(name: str, modules: dict[str, nn.Module]) -> str | None:
    """If a module is known never to be called, say why, and what to select instead."""
    parent, _, own = name.rpartition(".")
    if type(modules[name]).forward is nn.Module.forward and "forward" not in vars(modules[name]):
        return f"it has no forward. Select its children, as in {join(name, '*')!r}."
    if own == "out_proj" and type(modules[parent]).forward is nn.MultiheadAttention.forward:
        return f"MultiheadAttention uses its weights without calling it. Select {parent!r}."
    return None
