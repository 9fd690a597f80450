"""A use in an op that has a kernel: a linear layer, a convolution, an embedding or a norm."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.containers import index_of
from gradwire.kernels import Call, Kernel, KernelCall
from gradwire.parameter_uses.derived.tags import (
    TrackedTag,
    Variant,
    silenced_in,
    source_of,
    variant_of,
)
from gradwire.parameter_uses.gates import ParameterTag
from gradwire.parameter_uses.recorder import UseRecorder, UseResult
from gradwire.parameter_uses.reduction import KernelUse
from gradwire.parameter_uses.replay import autocast_dtype, with_spare_statistics
from gradwire.parameter_uses.silence import Pattern, ZeroedUnits
from gradwire.tracking.op_rules.spec import Kind, OpSpec
from gradwire.tracking.tags import MIXED, ExampleTag, Fault
from gradwire.tracking.tracker import ExampleTracker


def parse_layer(tracker: ExampleTracker, op: OpSpec, call: Call) -> KernelCall | None:
    """Read a call as a layer with examples in its input alone, if it is one."""
    layer = None if op.kernel is None or "out" in call.kwargs else op.kernel(call)
    if layer is None or tracker.tag_of(layer.x) is None or layer.x.dtype.is_complex:
        return None
    if tracker.tag_of(layer.weight) is not None or tracker.tag_of(layer.bias) is not None:
        return None
    is_tracked = tracker.has_other_tag(layer.weight) or tracker.has_other_tag(layer.bias)
    return layer if is_tracked else None


def run_layer(recorder: UseRecorder, op: OpSpec, call: Call, layer: KernelCall) -> UseResult | None:
    """Run the layer: once, or once for each pattern of silence if zeroing its units will not do.

    Return `None` if the input's examples were a guess that does not fit this op.
    """
    tracker, silence, kernel = recorder.tracker, recorder.silence, layer.kernel
    weight_tag, bias_tag = recorder.tracked_tag(layer.weight), recorder.tracked_tag(layer.bias)
    tags = [tag for tag in (weight_tag, bias_tag) if tag is not None]
    silenced, x_tag = silenced_in(silence, tags), tracker.tag_of(layer.x)
    assert x_tag is not None
    units = _zeroed_units(op, layer, x_tag, weight_tag, bias_tag, silenced) if silenced else None
    x = _prepare_input(recorder, kernel, layer.x, x_tag, units)
    tag, results = None, []
    for pattern in silence.patterns(silenced) if silenced and units is None else [()]:
        weight = variant_of(silence, layer.weight, weight_tag, pattern)
        bias = variant_of(silence, layer.bias, bias_tag, pattern)
        if pattern and op.kind is Kind.RUNNING_NORM:
            kernel = op.kernel(with_spare_statistics(call)).kernel  # type: ignore[misc, union-attr]
        targets = (*weight.targets, *bias.targets)
        aliases = recorder.after_the_op(targets) if x.requires_grad else targets
        plain = recorder.plain_values((weight, bias))
        out = kernel.forward(x, *(plain or (weight.value, bias.value)))
        if tag is None:
            tag = _output_tag(tracker, op, call, kernel, x_tag, out)
            if tag is None:
                return None
            tag = recorder.accept(op.name, tag, out.shape, (*weight.partitions, *bias.partitions))
        shape = () if weight.value is None else tuple(weight.value.shape)
        use = KernelUse(op.name, tag, kernel, shape, weight.partitions, bias.partitions)
        recorded = use._replace(is_plain=True) if plain else use
        results.append((pattern, _finish_output(recorder, recorded, x, out, units, aliases)))
    assert tag is not None
    out, repeat, position = results[0][1], None, index_of(layer.x, call.args)
    # In a later call, an untracked weight, bias or statistic may be another tensor of that shape.
    is_all_tracked = len(tags) == (layer.weight is not None) + (layer.bias is not None)
    if len(results) > 1:
        out = silence.choose(results, silenced, tag, silence.describe(source_of(tags[0]), op.name))
    elif is_all_tracked and op.kind is not Kind.RUNNING_NORM and position >= 0:
        operands = (position, x_tag, layer.weight, layer.bias)
        repeat = functools.partial(_repeat, use, *operands, units, targets)
    tracker.tag_result(out, tag, written=False)
    return UseResult(out, repeat)


def _repeat(
    use: KernelUse,
    position: int,
    x_tag: ExampleTag,
    weight: Tensor | None,
    bias: Tensor | None,
    units: ZeroedUnits | None,
    targets: tuple[Tensor, ...],
    recorder: UseRecorder,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    """Do what `run_layer` did, with all its decisions made."""
    x = _prepare_input(recorder, use.kernel, args[position], x_tag, units)
    values: Any = (
        weight if weight is None else weight.detach(),
        bias if bias is None else bias.detach(),
    )
    aliases = recorder.after_the_op(targets) if x.requires_grad else targets
    if recorder.tracker.batch.has_plain_parameters:
        count = len(use.weights)
        variants = map(
            Variant, values, (use.weights, use.biases), (targets[:count], targets[count:])
        )
        if plain := recorder.plain_values(list(variants)):
            values, use = plain, use._replace(is_plain=True)
    out = use.kernel.forward(x, *values)
    if targets:
        recorder.note_use(use.op, use.tag, out.shape, use.partitions)
    return _finish_output(recorder, use, x, out, units, aliases)


def _prepare_input(
    recorder: UseRecorder, kernel: Kernel, x: Tensor, tag: ExampleTag, units: ZeroedUnits | None
) -> Tensor:
    low = autocast_dtype("cpu" if x.is_cpu else x.device.type)
    if low is not None and kernel.traits().is_linear and x.dtype != torch.float64:
        x = x.to(low)  # so that the smaller copy is what is saved, as under plain autocast
    return x if units is None or units.on_output else recorder.silence.zero_units(x, tag, units)


def _finish_output(
    recorder: UseRecorder,
    use: KernelUse,
    x: Tensor,
    out: Tensor,
    units: ZeroedUnits | None,
    targets: Sequence[Tensor],
) -> Tensor:
    if units is not None and units.on_output:
        out = recorder.silence.zero_units(out, use.tag, units)
    if not targets:
        return out
    if not use.weights and not x.is_nested:
        # A bias needs only the input's shape, and the model may still change the input in place.
        x = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
    return recorder.attach(use, (x,), (out,), targets)[0]


def _output_tag(
    tracker: ExampleTracker, op: OpSpec, call: Call, kernel: Kernel, x_tag: ExampleTag, out: Tensor
) -> ExampleTag | None:
    """Return the tag of a layer's output, whose examples must lie along the kernel's rows."""
    row_dims, mixes = kernel.row_dims(out.ndim), kernel.traits().mixes_rows
    examples = x_tag.examples
    is_by_row = examples is not None and max(examples.dims, default=-1) < row_dims
    if is_by_row and not x_tag.tokens and not mixes:
        return x_tag
    tag = tracker.result_tags(op, call, [out])[0]
    if tag is None or tag.examples is None:
        return tag
    reaches = tag.reaches_parameter
    if max(tag.examples.dims, default=-1) >= row_dims:
        fault = Fault(MIXED, op.name, reaches)
        return None if tag.is_tentative() else ExampleTag(None, (), reaches, (), fault)
    is_norm = op.kind is Kind.RUNNING_NORM
    if is_norm and (not reaches or (mixes and tracker.tolerates(call.input, tag.fault))):
        # A batch norm's statistics mix its input's gradient, but not that of its own weights.
        return tag._replace(fault=x_tag.fault)
    if mixes and tag.fault is None and not tracker.in_mixing_module():
        return tag._replace(fault=Fault(MIXED, tracker.locate(op.name), reaches))
    return tag


def _zeroed_units(
    op: OpSpec,
    layer: KernelCall,
    x_tag: ExampleTag,
    weight: TrackedTag | None,
    bias: TrackedTag | None,
    silenced: Pattern,
) -> ZeroedUnits | None:
    """Say which activations to zero in order to silence a layer, if that is enough."""
    if not isinstance(weight, ParameterTag) or not layer.kernel.traits().is_linear:
        return None
    partition = weight.partition
    is_whole = len(partition.regions) == 1
    dim = 0 if is_whole else partition.dim
    units = None if dim is None else layer.kernel.units(dim)
    if units is None:
        return None
    on_output, axis = units
    of_bias = bias.partition if isinstance(bias, ParameterTag) else None
    bias_is_alike = layer.bias is None or (
        of_bias is not None and of_bias.layout == partition.layout
    )
    if (on_output or is_whole) and bias_is_alike:
        return ZeroedUnits(op.name, partition, silenced, True, axis)
    bias_stays = bias is None or (
        of_bias is not None and not any(region in silenced for region in of_bias.regions)
    )
    # A token's silence is for a convolution's output there, not for what its neighbours read.
    reads_neighbours = axis != -1 and bool(x_tag.tokens)
    if (not on_output or is_whole) and bias_stays and not reads_neighbours:
        return ZeroedUnits(op.name, partition, silenced, False, axis)
    return None
