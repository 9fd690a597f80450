"""Attributes of tensors while Dynamo traces. It keeps them by variable, not by tensor."""

from typing import Any

from torch import Tensor


def _variables(context: Any, *names: str) -> list[Any]:
    """Return Dynamo's record of side effects, then the caller's variables of these names."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    found = [
        context.get_local(n)._i_will_not_complain_if_bc_breaks_VariableTracker() for n in names
    ]
    return [tracer.output.side_effects, *(variable.realize() for variable in found)]


def _track(context: Any) -> None:
    from torch._dynamo.variables.base import AttributeMutationNew

    effects, tensor = _variables(context, "tensor")
    if tensor.mutation_type is None and tensor.source is None:
        effects._track_obj(tensor.proxy, tensor, AttributeMutationNew)


def allow(tensor: Tensor) -> None:
    """Let attributes be set on a tensor that is one of an op's several results."""
    from torch._dynamo.comptime import comptime

    comptime(_track)


def _memory(variable: Any) -> Any:
    fake = variable.proxy.node.meta.get("example_value") if hasattr(variable, "proxy") else None
    return fake.untyped_storage()._cdata if isinstance(fake, Tensor) else None


def _replace(context: Any) -> None:
    from torch._dynamo.variables import TensorVariable

    effects, tensor, name, value = _variables(context, "tensor", "name", "value")
    key = name.as_python_constant()
    for other in list(effects.id_to_variable.values()):
        alias = isinstance(other, TensorVariable) and _memory(other) == _memory(tensor)
        if alias and other is not tensor and effects.is_attribute_mutation(other):
            effects.store_attr(other, key, value)


def set_on_aliases(tensor: Tensor, name: str, value: Any) -> None:
    """Set an attribute on every other tensor that shares this one's memory."""
    from torch._dynamo.comptime import comptime

    comptime(_replace)
