"""The boundary under `torch.compile` and `torch.func`, where an edge has to return a copy."""

from typing import Any

from gradwire.core.calls import Proceed
from gradwire.core.private.aliasing import untransformed, version
from gradwire.edges.nests import find, find_in_call, put
from gradwire.edges.visit import Visit, put_in_call, restore


def cross(visit: Visit, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `proceed` with the visit's edges around it."""
    keys, given = find_in_call(args, kwargs)
    twins = visit.inputs(args, kwargs, keys, given)
    args, kwargs = put_in_call(args, kwargs, twins)
    output = proceed(args, kwargs)
    for tensor, twin in zip(given, twins, strict=True):
        if twin is not tensor and version(untransformed(twin)):
            tensor.copy_(twin)
    output = put(output, iter(visit.outputs(output, *find(output))))
    restore(args, kwargs, twins, given)
    return output
