"""The boundary under `torch.compile` and `torch.func`, where an edge has to return a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError
from gradwire.core.private.aliasing import adopt, base_of, untransformed, version, version_witness
from gradwire.core.private.compiler import with_side_effects
from gradwire.core.private.tracing import refuse_if_they_part, traced_version_and_memory
from gradwire.edges.labels import Label
from gradwire.edges.links import shared_memory_error
from gradwire.edges.nests import find, find_in_call, index_of, put
from gradwire.edges.nodes import edge
from gradwire.edges.visit import Visit, put_in_call, restore


def effect(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that changes Python state, also in a checkpoint that Dynamo is tracing."""
    if torch.compiler.is_dynamo_compiling():
        return with_side_effects(function)(*args)
    return function(*args)


def _state(tensor: Tensor) -> tuple[int, int]:
    """Return the tensor's version, and a number that names its memory."""
    if torch.compiler.is_dynamo_compiling():
        return traced_version_and_memory(tensor)
    plain = untransformed(tensor)
    return 0 if plain.is_inference() else version(plain), id(base_of(plain))


def cross(visit: Visit, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `proceed` with the visit's edges around it."""
    keys, given = find_in_call(args, kwargs)
    twins = visit.inputs(args, kwargs, keys, given)
    before = [_state(twin) for twin in twins]
    swapped = any(twin is not tensor for twin, tensor in zip(twins, given, strict=True))
    if swapped:
        args, kwargs = effect(put_in_call, args, kwargs, twins)
    output = proceed(args, kwargs)
    written = [at for at, twin in enumerate(twins) if _state(twin)[0] != before[at][0]]
    for at in written:
        if twins[at] is not given[at] and index_of(twins[at], twins) == at:
            _write_back(visit, at, given, twins)
    keys, olds = find(output)
    news = list(visit.outputs(output, keys, olds))
    memories = [_state(old)[1] for old in olds]
    for at, old in enumerate(olds):
        new = news[at]
        if index_of(old, olds) != at:
            news[at] = news[index_of(old, olds)]
        elif (source := index_of(old, twins)) in written:
            # An in-place module: the caller's tensor is the output, whichever name it goes by.
            news[at] = given[source] if new is old else _overwrite(given[source], new)
        else:
            for tensor, (_, memory) in zip(given, before, strict=True):
                if memory == memories[at] and _state(new)[1] != _state(tensor)[1]:
                    news[at] = _guard(visit, tensor, new)
            for other in range(at):
                if memories[other] == memories[at] and olds[other] is not old and new is not old:
                    news[at] = _guard(visit, news[other], new)
    output = effect(put, output, iter(news))
    if swapped:
        effect(restore, args, kwargs, twins, given)
    return output


def _write_back(visit: Visit, at: int, given: list[Tensor], twins: Any) -> None:
    memory = _state(given[at])[1]
    for tensor, twin in zip(given, twins, strict=True):
        if twin is not twins[at] and _state(tensor)[1] == memory:
            raise shared_input_error(visit.label)
    given[at].copy_(twins[at])


def _overwrite(tensor: Tensor, new: Tensor) -> Tensor:
    """Give `tensor` the history of its equal `new`, and keep valid what the module saved."""
    if torch.compiler.is_dynamo_compiling():
        return tensor.copy_(new)
    adopt(tensor, new)
    return tensor


def shared_input_error(label: Label) -> GradwireError:
    """Explain an in-place op on one of two inputs that overlap."""
    return GradwireError(
        f"{label} changed an input in place that shares memory with another of its inputs. "
        "gradwire cannot follow the change from one to the other. Pass a clone, or make that op "
        "out of place."
    )


def _guard(visit: Visit, source: Tensor, copy: Tensor) -> Tensor:
    """Refuse a later in-place op that, without us, would have changed both."""
    if torch.compiler.is_dynamo_compiling():
        refuse_if_they_part(source, copy, shared_memory_error)
        return copy
    watched: list[tuple[Tensor, int]] = []
    label = visit.label

    def check(grad: Tensor) -> Tensor:
        if any(version(witness) != then for witness, then in watched):
            raise shared_memory_error(label)
        return grad

    copy = edge(copy, check)
    plain = [untransformed(source), untransformed(copy)]
    watched.extend((version_witness(tensor), version(tensor)) for tensor in plain)
    return copy
