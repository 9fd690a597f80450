"""The rules of ops that copy entries to new places."""

from typing import Any

import torch

from gradwire.loss_check.node_call import NodeCall
from gradwire.loss_check.sources import ExamplesRead, merged, nothing, reshaped, with_grid
from gradwire.torch_compat.nodes import results_of


def along_an_axis(call: NodeCall) -> ExamplesRead | None:
    """Cover any op that works along axes on which nothing varies."""
    operands = call.present()
    dims = call.dims(len(operands[0].shape))
    for x in operands:
        is_cut = len(x.shape) == len(call.shape) and any(
            x.shape[d] != call.shape[d] for d in x.varying()
        )
        if is_cut or set(dims) & set(x.varying()) or len(x.shape) != len(operands[0].shape):
            return None
    result = merged(operands, operands[0].shape)
    if len(call.shape) < len(result.shape):
        result = result._replace(grid=result.grid.squeeze(dims))
    return result._replace(shape=call.shape)


def permuted(call: NodeCall) -> ExamplesRead:
    """Cover `permute`, `transpose` and `t`."""
    (x,) = call.present()
    if call.op == "permute":
        return with_grid([x], x.grid.permute(*call.dims(len(x.shape)), -1), call.shape)
    dims = (0, -1) if call.op == "t" else (call.saved("dim0"), call.saved("dim1"))
    return with_grid([x], x.grid.transpose(*[d % max(len(x.shape), 1) for d in dims]), call.shape)


def sliced(call: NodeCall) -> ExamplesRead | None:
    """Cover ops that take a part of one axis."""
    (x,), op = call.present(), call.op
    (dim,) = call.dims(len(x.shape))
    if dim not in x.varying():
        return along_an_axis(call)
    index: Any
    if op == "slice":
        index = slice(*[call.saved(name) for name in ("start", "end", "step")])
    elif op in ("select", "index_select"):
        index = call.saved("index")
        index = index.cpu() if op == "index_select" else index
    elif op == "unbind":
        index = call.output_nr
    else:
        start = sum(each.shape[dim] for each in results_of(call.node)[: call.output_nr])
        index = slice(start, start + call.shape[dim])
    return with_grid([x], x.grid[(*[slice(None)] * dim, index)], call.shape)


def indexed(call: NodeCall) -> ExamplesRead:
    """Cover indexing by tensors."""
    (x,), index, dims, at = call.present(), [], list[int](), 0
    for item in call.saved("indices"):
        width = item.ndim if item is not None and item.dtype in (torch.bool, torch.uint8) else 1
        index.append(slice(None) if item is None else item.cpu())
        dims += [] if item is None else range(at, at + width)
        at += width
    return with_grid([x], x.full(dims)[tuple(index)], call.shape)


def scattered(call: NodeCall) -> ExamplesRead | None:
    """Cover ops that add entries up by an index, as the pooling of graphs does."""
    (dim,), (start, source) = call.dims(len(call.shape)), call.operands
    if source is None or not source.shape:
        return None
    index, rank = call.saved("index"), len(call.shape)
    if call.op == "index_add":
        index = index.view([-1 if d == dim else 1 for d in range(rank)]).expand(source.shape)
    others = [d for d in range(rank) if d != dim]
    if index.shape != source.shape or any(source.shape[d] != call.shape[d] for d in others):
        return None
    for d in [d for d in others if index.stride(d) == 0]:  # an index that was expanded
        index = index.narrow(d, 0, 1)
    values, index = torch.broadcast_tensors(source.full([dim]), index.cpu().long()[..., None])
    empty = nothing().repeat(*values.shape[:dim], call.shape[dim], *values.shape[dim + 1 : -1], 1)
    result = with_grid([source], empty.scatter_reduce_(dim, index, values, "amax"), call.shape)
    result = result if start is None else merged([result, start], call.shape)
    mixes = bool(result.reads_several().any())
    # A maximum reads only the entry that wins, which its Jacobian shows.
    return None if mixes and call.op == "scatter_reduce" else result._replace(may_mix=mixes)


def joined(call: NodeCall) -> ExamplesRead | None:
    """Cover `stack`, and `cat` where every length is known."""
    (dim,), operands = call.dims(len(call.shape)), call.operands
    if call.op == "cat":
        lengths = [x.shape[dim] if x else 0 for x in operands]
    else:
        lengths = [1] * len(operands)
    if sum(lengths) != call.shape[dim]:
        return None
    pieces = [
        nothing() if x is None else x.grid if call.op == "cat" else x.grid.unsqueeze(dim)
        for x in operands
    ]
    sizes = [
        n if any(p.ndim > 1 and p.shape[d] > 1 for p in pieces) else 1
        for d, n in enumerate(call.shape)
    ]
    pieces = [
        p.expand(*sizes[:dim], n, *sizes[dim + 1 :], 4)
        for p, n in zip(pieces, lengths, strict=True)
    ]
    grid = torch.cat(pieces, dim)
    first = grid.narrow(dim, 0, 1)
    return with_grid(call.present(), first if (grid == first).all() else grid, call.shape)


def cat(call: NodeCall) -> ExamplesRead | None:
    """Cover `cat`."""
    (dim,), present = call.dims(len(call.shape)), call.present()
    is_alike = all(torch.equal(x.grid, present[0].grid) for x in present)
    is_across = is_alike and dim not in present[0].varying()
    return along_an_axis(call) if is_across else joined(call)


def padded(call: NodeCall) -> ExamplesRead | None:
    """Cover padding along axes on which nothing varies."""
    (x,), amounts = call.present(), call.saved("pad")
    touched = {len(x.shape) - 1 - n // 2 for n, amount in enumerate(amounts) if amount}
    return None if touched & set(x.varying()) else x._replace(shape=call.shape)


def view_of_a_written_tensor(call: NodeCall) -> ExamplesRead | None:
    """Cover the view of a whole tensor that autograd takes anew after a write."""
    (x,) = call.present()
    strides = torch.empty(call.shape, device="meta").stride()
    is_whole = torch.Size(x.shape).numel() == torch.Size(call.shape).numel()
    return reshaped(x, call.shape) if is_whole and call.saved("stride") == strides else None
