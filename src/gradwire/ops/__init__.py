"""Ops whose weight gradient can be computed apart from their input gradient.

To add one, write a `Kernel` and a parser in a file of its own, and list the parser here.
"""

from collections.abc import Callable
from typing import Any

from gradwire.ops import conv, embedding, linear, norms
from gradwire.ops.call import Call
from gradwire.ops.kernel import Kernel, Layer
from gradwire.ops.names import name_of

__all__ = ["Call", "Kernel", "Layer", "name_of", "parse"]

_PARSERS: dict[str, Callable[[Call], Layer | None]] = {
    **linear.PARSERS,
    **conv.PARSERS,
    **embedding.PARSERS,
    **norms.PARSERS,
}


def parse(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layer | None:
    """Read a call of the op `name` as a layer, or return `None` if no kernel fits it."""
    parser = _PARSERS.get(name)
    layer = None if parser is None or "out" in kwargs else parser(Call(name, args, kwargs))
    return None if layer is None or layer.x.dtype.is_complex else layer
