# SHIM: use gradwire.rewriting.rule_chain.applies_rules
from torch.autograd.function import BackwardCFunction

from gradwire.module_io.identity_nodes import HookFunction, hook_of
from gradwire.rewriting.rule_chain import FreedAfterBackward as UntilBackward

__all__ = ["UntilBackward"]
_classes: list[type] = [UntilBackward]
_classes += [f._backward_cls for f in HookFunction.__subclasses__()]
for _class in _classes:
    _read = hook_of if issubclass(_class, BackwardCFunction) else lambda self: self.hook
    _class.back = property(_read)  # type: ignore[attr-defined]
