"""Decide what each op of a batch is: one that only moves examples, or a use of a parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradwire.core.containers import labelled_leaves
from gradwire.core.open_batches import Identity
from gradwire.kernels import Call
from gradwire.parameter_uses.broadcast import run_broadcast
from gradwire.parameter_uses.derived import observers
from gradwire.parameter_uses.derived.tags import DerivedTag
from gradwire.parameter_uses.derived.tensors import DerivedTensors
from gradwire.parameter_uses.gates import ParameterTag
from gradwire.parameter_uses.kernel import parse_layer, run_layer
from gradwire.parameter_uses.recompute import run_recomputed
from gradwire.parameter_uses.recorder import UseResult
from gradwire.parameter_uses.reduction import RowReduction
from gradwire.torch_compat.dynamo import inline_only_recursively
from gradwire.tracking import escaped_mixing, model_boundary
from gradwire.tracking.mode import Args, CalledModule, Kwargs, OpHandler
from gradwire.tracking.model_boundary import Input
from gradwire.tracking.op_rules.spec import Kind, OpSpec
from gradwire.tracking.op_rules.table import op_named
from gradwire.tracking.tags import ExampleTag

_KEEP_THE_TAG = (Kind.ELEMENTWISE, Kind.DROPOUT, Kind.CONVERSION)
_LEAVES = (Tensor, PackedSequence)
_PRODUCTS = ("mul", "multiply", "dot", "inner", "outer", "matmul", "mm", "mv", "einsum")


class UseHandler(OpHandler):
    """The `OpHandler` of a batch. Dynamo can trace it; `EagerUseHandler` adds what it cannot."""

    def __init__(self, derived: DerivedTensors, reduction: RowReduction) -> None:
        self.derived, self.recorder, self.reduction = derived, derived.recorder, reduction
        self.tracker = self.recorder.tracker

    def run(self, op: OpSpec, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return self.work_out(op, Call(func, op.name, args, kwargs)).out

    def work_out(self, op: OpSpec, call: Call) -> UseResult:
        """Run an op, and tag its results."""
        tracker = self.tracker
        if call.kwargs.get("out", True) is None:
            call.kwargs = {key: value for key, value in call.kwargs.items() if key != "out"}
        if op.kind is Kind.RUNNING_NORM:
            tracker.refuse_batch_statistics(call, lambda: self.recorder.silence.varies_anywhere)
        operands = op.operands(call.args, call.kwargs)
        tags = [tag for tag in map(tracker.read, operands) if tag is not None]
        examples = [tag for tag in tags if isinstance(tag, ExampleTag)]
        if not tags and "out" not in call.kwargs:
            out = call.func(*call.args, **call.kwargs)
            tracker.after_constant_op(op, call, out)
            return UseResult(out)
        is_unary = len(operands) == len(examples) == 1 and "out" not in call.kwargs
        if is_unary and op.kind in _KEEP_THE_TAG and not op.in_place:
            out = call.func(*call.args, **call.kwargs)
            if isinstance(out, Tensor) and out.is_floating_point():
                tracker.tags.set(out, examples[0])
                return UseResult(out)
            return UseResult(tracker.tag_results(op, call, out, False))
        in_place = op.in_place or bool(call.kwargs.get("inplace"))
        in_place = in_place and isinstance(call.input, Tensor)
        if in_place:
            tracker.before_write(call.input)
        if len(examples) == len(tags):
            out = tracker.run(op, call, in_place)
            if call.name in _PRODUCTS and tracker.forward.in_model and isinstance(out, Tensor):
                escaped_mixing.refuse_product_of_sums(tracker, op.name, operands, out)
            return UseResult(out)
        return self.with_tracked(op, call, operands, in_place, bool(examples))

    def with_tracked(
        self, op: OpSpec, call: Call, operands: list[Tensor], in_place: bool, meets_examples: bool
    ) -> UseResult:
        """Run an op of which some operands are tracked parameters, or are derived from them."""
        own = self.recorder.tracked_tag(call.input)
        edits = isinstance(own, DerivedTag) and (in_place or op.kind is Kind.SET_DATA)
        if not (self.tracker.expects_backward() or self.recorder.silence.flags or edits):
            return UseResult(self.tracker.run(op, call, in_place))
        if isinstance(own, DerivedTag) and op.kind is Kind.HOOK:
            return UseResult(observers.register_hook(self.derived, call, own))
        in_place = in_place or edits
        self.derived.before_use(operands, in_place, meets_examples)
        is_parameter = isinstance(own, ParameterTag)
        on_the_parameter = is_parameter and (in_place or op.kind in (Kind.HOOK, Kind.SET_DATA))
        if on_the_parameter or op.kind is Kind.FOREACH:  # as an optimizer's step is
            return UseResult(call.func(*call.args, **call.kwargs))
        converts = is_parameter and op.kind is Kind.CONVERSION
        if converts and call.func(*call.args, **call.kwargs) is call.input:
            return UseResult(call.input)
        return self.use_or_derive(op, call, operands, in_place, meets_examples)

    def use_or_derive(
        self, op: OpSpec, call: Call, operands: list[Tensor], in_place: bool, meets_examples: bool
    ) -> UseResult:
        """Record a use if the tracked operands meet examples here, or else derive a tensor."""
        if op.kind is not Kind.DETACH:  # copying or saving a model is no forward
            self.tracker.batch.has_forward = True
        result = self._use(op, call, in_place) if meets_examples else None
        if result is not None:
            for _, tag in self.derived.tracked_among(operands):
                for key in tag.unsilenced_outputs if isinstance(tag, DerivedTag) else ():
                    self.tracker.confirm(key)
            return result
        if "out" in call.kwargs:
            return UseResult(call.func(*call.args, **call.kwargs))
        return UseResult(self.derived.run(op, call, operands, in_place))

    def _use(self, op: OpSpec, call: Call, in_place: bool) -> UseResult | None:
        """Choose the cheapest kind of use that fits the call."""
        if (layer := parse_layer(self.tracker, op, call)) is not None:
            return run_layer(self.recorder, op, call, layer)
        if op.broadcasts is not None and "out" not in call.kwargs:
            return run_broadcast(self.recorder, op, call, in_place)
        return run_recomputed(self.recorder, op, call, in_place)

    def ignores_call(self) -> bool:
        self.tracker.batch.has_forward = True
        return not self.tracker.expects_backward() and not self.recorder.silence.flags

    def enter_model(self, module: CalledModule, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        forward = self.tracker.forward
        forward.call_has_backward, forward.has_faults = self.tracker.expects_backward(), False
        if forward.call_has_backward and not forward.is_recomputation:
            self.reduction.begin_call()
        if module.is_model:
            self.tracker.batch.has_silenced = False
        inputs = labelled_leaves(args, "args", _LEAVES)
        if kwargs:  # the first parameter of `forward` comes first, in whatever order it was passed
            inputs += labelled_leaves({module.first_argument: None, **kwargs}, "kwargs", _LEAVES)
        self.tag_inputs(module, inputs)
        return args, kwargs

    def tag_inputs(self, module: CalledModule, inputs: list[tuple[str, Input]]) -> Tensor | None:
        """Tag an outermost call's inputs, and return the one that counts as the first."""
        return model_boundary.tag_inputs(self.tracker, inputs, self.tracker.forward.input_tags)

    def check_outputs(self, output: Any) -> None:
        for _, value in labelled_leaves(output, "", _LEAVES):
            self.check_output(model_boundary.tensor_of(value))
        if torch.is_grad_enabled():
            self.check_escaped(output)

    def check_escaped(self, output: Any) -> None:
        """Check the tensors that leave an outermost call other than as what it returns."""
        if self.tracker.forward.has_faults:
            escaped_mixing.check_objects(self.tracker, output)

    def check_output(self, output: Tensor) -> None:
        """Take in one of the tensors that an outermost call has returned."""
        self.tracker.crosses_model_boundary(output)
        if self.tracker.expects_backward():
            escaped_mixing.check_output(self.tracker, output)

    @inline_only_recursively
    def leave_model(self) -> None:
        # The same tensor may be another call's input, in another role.
        forward = self.tracker.forward
        replaced, forward.input_tags, forward.call_has_backward = forward.input_tags, [], True
        for tensor, old in replaced:
            self.tracker.tags.set(tensor, old)
            self.tracker.crosses_model_boundary(tensor)

    def mark(self, tensor: Tensor, tag: ExampleTag | str) -> Tensor:
        tracker = self.tracker
        if tracker.has_other_tag(tensor):
            if not isinstance(tag, ExampleTag):
                return tensor
            # Adding zeros that hold the examples makes this a use like any other.
            zeros = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            operands = (tensor, self.mark(zeros, tag))
            return self.run(op_named("add"), torch.add, operands, {})  # type: ignore[no-any-return]
        if isinstance(tag, ExampleTag):
            tracker.batch.sizes.add_tagged(tag)
            old = tracker.tag_of(tensor)
            tag = tag.reaching(tensor.requires_grad or (old is not None and old.reaches_parameter))
        tracker.tags.set(tensor, tag)
        return tensor

    def apply_identity(self, tensors: Sequence[Tensor], identity: Identity) -> Sequence[Tensor]:
        tags = [self.tracker.read(tensor) for tensor in tensors]
        if all(tag is None or isinstance(tag, ExampleTag) for tag in tags):
            results = identity(tensors, True)
        else:
            results = observers.apply_identity(self.derived, tensors, identity)
        for result, tag in zip(results, tags, strict=True):
            if isinstance(tag, ExampleTag):
                self.tracker.tags.set(result, tag)
        return results
