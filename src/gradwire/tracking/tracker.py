"""Run an op as it is, and tag its results by its rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.core.containers import op_tensors
from gradwire.core.errors import RoutingError
from gradwire.kernels import Call, norms
from gradwire.torch_compat.tensors import base_of
from gradwire.tracking import inplace_writes, ownerless_rows
from gradwire.tracking.host_indices import note_range
from gradwire.tracking.op_rules.spec import Kind, Link, OpSpec, PerResult
from gradwire.tracking.owner_map import SEVERAL, OwnerMap, Shape, is_complete, is_readable
from gradwire.tracking.propagate import propagate
from gradwire.tracking.state import BatchState, ForwardState
from gradwire.tracking.tag_store import TagStore, TracedTagStore
from gradwire.tracking.tags import CONSTANT, MIXING_ADVICE, ExampleTag
from gradwire.tracking.untagged_tensors import SharedTensors, UntrackedGraph, is_from_earlier_batch


class ExampleTracker(ABC):
    """Follows examples through ops. One subclass serves eager code, and one serves Dynamo.

    Another package may put tags of its own on parameters. They pass through `read`, and are
    otherwise left alone.

    Attributes:
        has_side_effects: Set when working out a tag did more than return it. Such an op cannot be
            memoised.
    """

    def __init__(
        self, batch: BatchState, forward: ForwardState, tags: TagStore | TracedTagStore
    ) -> None:
        self.batch, self.forward, self.tags = batch, forward, tags
        self.has_side_effects = False

    def read(self, tensor: Tensor) -> Any:
        """Return a tensor's tag of any class, or `None` for a constant."""
        tag = self.tags.get(tensor)
        return None if isinstance(tag, str) else tag  # SHARED or CONSTANT

    def tag_of(self, value: Any) -> ExampleTag | None:
        """Return an argument's tag if it holds examples."""
        tag = self.read(value) if isinstance(value, Tensor) else None
        if not isinstance(tag, ExampleTag):
            return None
        # A tensor gains a gradient unseen if it is a custom Function's result, or if it is a view
        # of a tensor that was written to since.
        gained = not tag.reaches_parameter and self._may_reach_parameter(value, tag)
        return self.tags.canonical(tag.reaching(True)) if gained else tag

    def has_other_tag(self, value: Any) -> bool:
        """Whether a value has a tag of another package's."""
        tag = self.tags.get(value)
        return tag is not None and not isinstance(tag, (ExampleTag, str))

    def expects_backward(self) -> bool:
        """Whether gradients are recorded, now or when a reentrant checkpoint runs again."""
        return torch.is_grad_enabled() or self.forward.in_reentrant_checkpoint

    def locate(self, op: str) -> str:
        """Describe the running op for a message."""
        return op

    def in_mixing_module(self) -> bool:
        """Whether the running op is inside a module in which the user accepts mixing."""
        self.has_side_effects = self.has_side_effects or self.forward.allows_mixing
        return self.forward.allows_mixing

    def allows_mixing(self) -> bool:
        """Whether the user accepts that the running op mixes examples."""
        return self.batch.model.allow_mixing or self.in_mixing_module()

    def tolerates(self, tensor: Tensor | None, cause: object) -> bool:
        """Accept a fault if no parameter before a tensor tells examples apart, and note that.

        With `None` for the tensor, no parameter at all may tell them apart.
        """
        if self.batch.needs_owners and (tensor is None or self._may_need_owners(tensor)):
            return False
        self.note_tolerated(cause)
        return True

    def note_tolerated(self, cause: object) -> None:
        """Note what was accepted only because some parameters treat all examples alike."""
        self.has_side_effects = True
        self.batch.tolerated = self.batch.tolerated or str(cause)

    def _may_need_owners(self, tensor: Tensor) -> bool:
        """Whether a tensor's gradient may reach a parameter that tells examples apart."""
        return True

    def confirm(self, key: str | int) -> None:
        """Confirm an assumption about a further input."""
        self.has_side_effects = True
        self.batch.checks.confirm(key)

    def check_owners(self, owner_map: OwnerMap, op: str) -> None:
        """Have the batch refuse an op that gave an entry several owners on a device."""
        ids = owner_map.ids
        # `from_grid` has already checked ids that can be read.
        if ids is None or is_readable(ids) or is_complete(owner_map):
            return
        if not ids.is_cpu or self.batch.sizes.has_owners:
            self.check_apart((ids != SEVERAL).all(), op)

    def refuses_mixing(self) -> bool:
        """Whether `check_apart` would refuse mixing at the running op."""
        return self.forward.in_model and not self.allows_mixing() and self.batch.needs_owners

    def check_apart(self, condition: Tensor, op: str) -> None:
        """Have the batch refuse an op that mixes examples unless a condition holds."""
        if not self.forward.in_model or self.allows_mixing():
            return
        if not self.tolerates(None, f"{op} may mix examples"):
            self.batch.checks.require_from_graph(condition, f"{op} mixes examples. {MIXING_ADVICE}")

    def note_combined(self, owner_map: OwnerMap, op: str) -> None:
        """Note that an operand's padding, if it has any, may have reached an example's rows."""
        batch = self.batch
        is_checked = batch.sizes.has_padding and not self.allows_mixing()
        if is_checked and self.forward.in_model and ownerless_rows.may_have_padding(owner_map):
            batch.checks.padding_read_by = batch.checks.padding_read_by or op

    def fill_gaps(self, owner_map: OwnerMap, shape: Shape) -> OwnerMap:
        """Give owners to the rows that were computed from no example, where their places tell."""
        size = self.batch.sizes.examples()
        return ownerless_rows.with_gaps_filled(owner_map, shape, self.batch.gathered_from, size)

    def refuse_batch_statistics(self, call: Call, silence_varies: Callable[[], bool]) -> None:
        """Refuse a BatchNorm in training, before it changes its buffers."""
        if "batch" not in call.name or not norms.uses_input_statistics(call):
            return
        self.has_side_effects = True
        # Weight standardisation applies batch norm to a parameter, which holds no examples.
        if not self.forward.in_model or (tag := self.tag_of(call.input)) is None:
            return
        mixes = tag.reaches_parameter and self.expects_backward() and not self.allows_mixing()
        if mixes and not self.tolerates(call.input, "a BatchNorm in training mixes examples"):
            cause, advice = "so it mixes examples", f" {MIXING_ADVICE}"
        elif self.batch.has_silenced and not self.forward.is_recomputation and silence_varies():
            cause = "so its statistics would mix silenced examples with the others"
            advice = " Or put the silenced examples in a batch of their own."
        else:
            return
        raise RoutingError(
            f"{self.locate('BatchNorm')} is in training mode, {cause}. Call .eval() on it, or use "
            f"GroupNorm or LayerNorm.{advice}"
        )

    def run(self, op: OpSpec, call: Call, in_place: bool) -> Any:
        """Run an op of which some operands are tagged, and tag its results."""
        if in_place and op.kind is Kind.VIEW:  # the rule needs the shapes from before and after
            view = getattr(call.input, call.name)(*call.args[1:], **call.kwargs)
            tag = self.result_tags(op, call, [view])[0]
            self.tags.set(call.func(*call.args, **call.kwargs), tag)
            return call.input
        out = call.func(*call.args, **call.kwargs)
        if op.kind is Kind.SET_DATA and not self.has_other_tag(call.input):
            old, new = self.tag_of(call.input), self.tag_of(call.args[1])
            self._set(call.input, inplace_writes.outside_autograd(old, new))
        return self.tag_results(op, call, out, in_place)

    def tag_results(self, op: OpSpec, call: Call, out: Any, in_place: bool) -> Any:
        """Tag the results of an op that has returned `out`, and return what the caller gets."""
        results = [call.input] if in_place else op_tensors((out,), {})
        # In place, a result is an operand too: read all the tags before writing any.
        for result, tag in zip(results, self.result_tags(op, call, results), strict=True):
            if not self.has_other_tag(result):
                self.tag_result(result, tag, in_place or "out" in call.kwargs)
        # To Dynamo, an in-place op's result is another tensor, without the tag.
        return call.input if in_place and isinstance(out, Tensor) else out

    def result_tags(self, op: OpSpec, call: Call, results: list[Tensor]) -> list[ExampleTag | None]:
        """Apply an op's rule, and return the tag of each of its results."""
        if not results:
            return []
        if op.kind is Kind.GATHER:
            self.note_gather(call.input)
        links = op.rule(call, results[0], self.tag_of)
        return [
            self._result_tag(op, links.links(n) if isinstance(links, PerResult) else links, result)
            for n, result in enumerate(results)
        ]

    def _result_tag(self, op: OpSpec, links: list[Link], result: Tensor) -> ExampleTag | None:
        tag = propagate(links, result.shape, op.name, self)
        if tag is None:
            return None
        is_differentiable = result.is_floating_point() or result.is_complex()
        # Models count with `histc` in floats on a CPU and in integers on a GPU: treat both alike.
        keeps_tag = is_differentiable or op.name == "histc"
        if not keeps_tag and (tag.fault is not None or tag.examples is None):
            return None  # indices and masks from several examples count as constants
        # With gradients off, this may be a step of a custom Function, which has a gradient anyway.
        cuts = torch.is_grad_enabled() and (op.kind is Kind.DETACH or not is_differentiable)
        return tag.reaching(False) if cuts else tag

    def tag_result(self, tensor: Tensor, tag: ExampleTag | None, written: bool) -> None:
        """Tag a result. If the op has `written` into it, update the tags of its aliases too."""
        if written and not torch.is_grad_enabled():
            self.has_side_effects = True  # `requires_grad` is not in a call's signature
            if tensor.requires_grad:
                tag = inplace_writes.outside_autograd(self.tag_of(tensor), tag)
        if written and tag is not None:
            old, base = self.tag_of(tensor), base_of(tensor)
            if inplace_writes.keeps_owners(old, tag):
                outer = None if base is tensor else self.tag_of(base)
                if outer is not None and tag.reaches_parameter and not outer.reaches_parameter:
                    self.tags.set(base, outer.reaching(True))
            elif not (tag.is_tentative() and old is None and base is tensor):
                self._retag_aliases(tensor, tag)
        if tag is not None or self.tags.get(tensor) is not None:
            self._set(tensor, tag)

    def _set(self, tensor: Tensor, tag: ExampleTag | None) -> None:
        if tag is not None and tag.fault is not None and tag.fault.reaches_parameter:
            self.has_side_effects = True
            if self.forward.in_model and self.tolerates(tensor, tag.fault):
                tag = tag._replace(fault=tag.reaching(False).fault)
            else:
                self.forward.has_faults = True
        self.tags.set(tensor, tag)

    @abstractmethod
    def _may_reach_parameter(self, tensor: Tensor, tag: ExampleTag) -> bool:
        """Whether a tracked parameter's gradient may pass a tensor, although its tag says no."""

    @abstractmethod
    def _retag_aliases(self, tensor: Tensor, tag: ExampleTag) -> None:
        """Update the tags of the tensors that share memory with one that now has other owners."""

    def note_gather(self, source: Tensor) -> None:  # noqa: B027
        """Remember the owners of rows that an op picks from, for `fill_gaps`."""

    @abstractmethod
    def before_write(self, tensor: Tensor) -> None:
        """Call before an op with tagged operands writes into a tensor."""

    @abstractmethod
    def after_constant_op(self, op: OpSpec, call: Call, out: Any) -> None:
        """Call after an op whose operands are all untagged."""

    @abstractmethod
    def crosses_model_boundary(self, tensor: Tensor) -> None:
        """Call with each tagged input and each output of the model."""


class EagerTracker(ExampleTracker):
    """The tracker of eager code, which can also read autograd's graph and the Python stack.

    `graph` searches for the uses of any tracked parameter, and `graph_by_owner` only for the uses
    that tell examples apart.
    """

    tags: TagStore

    def __init__(
        self,
        batch: BatchState,
        forward: ForwardState,
        tags: TagStore,
        graph: UntrackedGraph,
        graph_by_owner: UntrackedGraph,
    ) -> None:
        super().__init__(batch, forward, tags)
        self.graph, self.graph_by_owner = graph, graph_by_owner
        self.shared = SharedTensors(batch.model)

    def read(self, tensor: Tensor) -> Any:
        tag = getattr(tensor, self.tags.attribute, None)
        if tag is not None or (node := tensor.grad_fn) is None:
            return None if type(tag) is str else tag
        if (tag := self.graph.tag_of(tensor, node)) is None:
            return None
        if tag.fault is not None:
            self.forward.has_faults = True
        if not self.batch.needs_owners and is_from_earlier_batch(tag):
            self.batch.needs_owners = self.graph_by_owner.reaches_parameter(node)
        return tag

    def _may_need_owners(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn if torch.is_grad_enabled() else None
        is_known = node is not None and self.batch.has_plain_parameters
        return not is_known or self.graph_by_owner.reaches_parameter(node)  # type: ignore[arg-type]

    def _may_reach_parameter(self, tensor: Tensor, tag: ExampleTag) -> bool:
        if tag.fault is not None:
            self.has_side_effects = True  # the answer decides something, and is in no signature
        return (node := tensor.grad_fn) is not None and self.graph.reaches_parameter(node)

    def locate(self, op: str) -> str:
        self.has_side_effects = True  # the same call in another module needs another answer
        return self.batch.model.locate(op)

    def _retag_aliases(self, tensor: Tensor, tag: ExampleTag) -> None:
        base = base_of(tensor)
        if base is not tensor and not self.has_other_tag(base):
            new = inplace_writes.base_after_write(base, self.tag_of(base), tensor, tag)
            self.tags.set(base, new)
        for view in self.tags.views_of(base):
            if view is not tensor and isinstance(old := self.tags.get(view), ExampleTag):
                reaches = old.reaches_parameter or tag.reaches_parameter
                self.tags.set(view, inplace_writes.overwritten(reaches))

    def note_gather(self, source: Tensor) -> None:
        tag = self.tag_of(source)
        if tag and tag.examples and len(tag.examples.dims) == 1 and not tag.is_tentative():
            self.batch.gathered_from[source.shape[tag.examples.dims[0]]] = tag.examples

    def before_write(self, tensor: Tensor) -> None:
        # The write gives an untagged tensor and its base a new `grad_fn`, which would make them
        # look like the output of untracked code.
        for written in (tensor, base_of(tensor)):
            if self.read(written) is None:
                self.tags.set(written, CONSTANT)

    def after_constant_op(self, op: OpSpec, call: Call, out: Any) -> None:
        if call.name == "arange" and not out.is_cpu:
            self.has_side_effects = True
            note_range(out, call.func, call.args, call.kwargs)
        if self.forward.in_model:
            return
        self.has_side_effects = True
        operands = op.operands(call.args, call.kwargs)
        result = operands[0] if op.in_place and operands else out
        if isinstance(result, Tensor) and (operands or op.kind is Kind.RANGE):
            self.shared.add_result(result, operands, op.is_random(call))

    def crosses_model_boundary(self, tensor: Tensor) -> None:
        pass  # the store already knows every tensor that eager code has tagged


class TracedTracker(ExampleTracker):
    """The tracker of code that Dynamo is tracing."""

    tags: TracedTagStore

    def _may_reach_parameter(self, tensor: Tensor, tag: ExampleTag) -> bool:
        return tensor.requires_grad and not tag.guesses and self.batch.has_uses

    def _retag_aliases(self, tensor: Tensor, tag: ExampleTag) -> None:
        self.tags.set_on_aliases(tensor, inplace_writes.overwritten(True))

    def before_write(self, tensor: Tensor) -> None:
        pass  # no graph is searched here

    def after_constant_op(self, op: OpSpec, call: Call, out: Any) -> None:
        # After a graph break, its `grad_fn` is the whole graph's, which may use tracked parameters.
        if isinstance(out, Tensor) and out.requires_grad:
            self.tags.set(out, CONSTANT)

    def crosses_model_boundary(self, tensor: Tensor) -> None:
        self.tags.remove_later(tensor)
