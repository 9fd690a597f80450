"""Put aliases on a call's inputs and outputs in such a way that the model cannot tell.

An alias shares memory with its tensor but has its own history, so an in-place op on one would
leave the other with new values and an old history. This file closes each way for that to happen.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import apply_identity
from gradwire.core.private.aliasing import adopt, base_of, node_number, version
from gradwire.edges import copies, links
from gradwire.edges.nests import Key, find, find_in_call, index_of, put
from gradwire.edges.nodes import is_copying
from gradwire.edges.visit import Visit, put_in_call, restore

_history = operator.attrgetter("grad_fn")


def cross(visit: Visit, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `proceed` with the visit's edges around it."""
    if is_copying():
        return copies.cross(visit, proceed, args, kwargs)
    keys, given = find_in_call(args, kwargs)
    versions = []
    for tensor in given:
        versions.append(version(tensor) if tensor.requires_grad else -1)
    aliases = visit.inputs(args, kwargs, keys, given)
    nodes = None
    if aliases is given:
        box = [proceed(args, kwargs)]
    else:
        nodes = list(map(_history, aliases))
        args, kwargs = put_in_call(args, kwargs, aliases)
        try:
            box = [proceed(args, kwargs)]
        except BaseException:
            restore(args, kwargs, aliases, given)
            raise
    written = []
    for at, tensor in enumerate(given):
        if tensor.requires_grad and version(tensor) != versions[at]:
            written.append(at)
        if nodes is not None and aliases[at] is not tensor:
            node: Any = nodes[at]
            if hasattr(node, "kept"):
                kept = weakref.ref(aliases[at]), version(aliases[at]), visit.label
                node.kept += (kept,)
    if written and nodes is not None:
        _write_back(visit, written, given, aliases, nodes)
    if not written and _is_own(box[0], aliases):
        output = _leave_alone(visit, box)
    else:
        output = _leave(visit, box, given, aliases, written)
    if nodes is not None and max(map(len, keys)) > 1:
        restore(args, kwargs, aliases, given)
    return output


def onto(visit: Visit, value: Any) -> Any:
    """Put the visit's output edges on a value that the caller may go on using."""
    return cross(_OutputsOf(visit), _first, (value,), {})


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0]


class _OutputsOf(Visit):
    def __init__(self, visit: Visit) -> None:
        self.label, self.visit = visit.label, visit

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        return self.visit.outputs(output, keys, tensors)


def _write_back(
    visit: Visit,
    written: list[int],
    given: list[Tensor],
    aliases: Sequence[Tensor],
    nodes: list[Any],
) -> None:
    """Give each input that the module changed in place the history of that change."""
    for at in written:
        tensor, alias = given[at], aliases[at]
        if alias is tensor or index_of(alias, aliases) != at:
            continue
        base = base_of(tensor)
        if any(aliases[i] is not alias and base_of(given[i]) is base for i in written):
            raise copies.shared_input_error(visit.label)
        if alias.grad_fn is not nodes[at]:
            links.settle(nodes[at], base)
            adopt(tensor, alias)
        elif _was_rebased(base, nodes[at]):
            raise GradwireError(
                f"{visit.label} changed an input in place through another reference to it. "
                "gradwire cannot follow that change. Make that op out of place."
            )


def _was_rebased(base: Tensor, since: Any) -> bool:
    return base.grad_fn is not None and node_number(base.grad_fn) > node_number(since)


def _is_own(output: Any, aliases: Sequence[Tensor]) -> bool:
    """Whether the output is one tensor, and neither a view nor an input."""
    return type(output) is Tensor and base_of(output) is output and index_of(output, aliases) < 0


def _leave_alone(visit: Visit, box: list[Tensor]) -> Tensor:
    """Do `_leave` for such an output, the commonest kind."""
    reference = weakref.ref(box[0])
    new = visit.outputs(box[0], [()], [box.pop()])[0]
    base = reference()
    if base is None or base is new:
        return new
    return links.link(new, base, visit.label, visit.strict or links.has_strict_link(base), None)


def _leave(
    visit: Visit, box: list[Any], given: list[Tensor], aliases: Sequence[Tensor], written: list[int]
) -> Any:
    """Put the edges on the output in `box`, the only reference that the caller has to it."""
    keys, olds = find(box[0])
    if written and aliases is not given:
        pairs = [(aliases[at], given[at]) for at in written if aliases[at] is not given[at]]
        olds = _rederive(olds, pairs)
        box[0] = put(box[0], iter(olds))
    news = list(visit.outputs(box[0], keys, olds))
    shared = _sharing(visit, olds, news, given, aliases, written)
    output = put(box.pop(), iter(news))
    del olds
    linked = False
    for at, reference, strict, via, _ in shared:
        # With our references gone, a base is alive only if someone else can still use it.
        if (base := reference()) is not None:
            old, new = news[at], links.link(news[at], base, visit.label, strict, via)
            news, linked = [new if t is old else t for t in news], True
    return put(output, iter(news)) if linked else output


def _sharing(
    visit: Visit,
    olds: list[Tensor],
    news: list[Tensor],
    given: list[Tensor],
    aliases: Sequence[Tensor],
    written: list[int],
) -> list[tuple[int, Any, bool, links.Via | None, Tensor | None]]:
    """List the outputs that are cut off from their base, with what `link` needs, and a hold."""
    shared = []
    for at, old in enumerate(olds):
        new = news[at]
        if not old.requires_grad or (at and index_of(new, news) != at):
            continue
        base = own = base_of(old)
        written_back = False
        if aliases is not given and (source := index_of(base, aliases)) >= 0:
            base = base_of(given[source])
            written_back = source in written and own is not base
        if new is old and base is own:
            continue
        beside = len(olds) > 1 and any(
            n is not new and base_of(o) is own for o, n in zip(olds, news, strict=True)
        )
        if written and not beside and index_of(old, given) in written:
            # An in-place module: the caller's tensor is the output, whichever name it goes by.
            adopt(old, new)
            news[:] = [old if t is new else t for t in news]
            continue
        via = links.source_of(old, own, written_back) if old is not own else None
        strict = visit.strict or links.has_strict_link(own)
        shared.append((at, weakref.ref(base), strict, via, base if beside else None))
    return shared


def _rederive(outputs: list[Tensor], pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Turn outputs on a changed input's alias into the same views of the input itself."""
    done = list(outputs)
    for at, output in enumerate(outputs):
        for alias, tensor in pairs:
            if (first := index_of(output, outputs)) != at:
                done[at] = done[first]
            elif output is alias:
                done[at] = tensor
            elif base_of(output) is alias and output.dtype == alias.dtype:
                has_edges = links.has_link(alias)
                done[at] = done[at] if has_edges else _view_like(output, base_of(tensor))
    return done


def _view_like(output: Tensor, base: Tensor) -> Tensor:
    return apply_identity(
        [output], lambda ts, whole: [links.view_like(ts[0], base)] if whole else ts
    )[0]
