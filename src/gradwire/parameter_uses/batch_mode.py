"""Put a batch's mode together from its parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core import graph_objects
from gradwire.core.containers import op_tensors
from gradwire.parameter_uses.derived import reentrant
from gradwire.parameter_uses.derived.copies import GradientTrap
from gradwire.parameter_uses.derived.tensors import DerivedTensors, TracedDerivedTensors
from gradwire.parameter_uses.eager_handler import EagerUseHandler
from gradwire.parameter_uses.gates import ParameterTag
from gradwire.parameter_uses.handler import UseHandler
from gradwire.parameter_uses.nodes import UseNode
from gradwire.parameter_uses.one_number import PlainGradient, needs_owners
from gradwire.parameter_uses.recorder import TracedUseRecorder
from gradwire.parameter_uses.reduction import RowReduction
from gradwire.parameter_uses.silence import EagerSilence, Silence
from gradwire.torch_compat.autograd import is_node_of, running_node
from gradwire.torch_compat.checkpoint import ApplyCheckpoint
from gradwire.tracking import escaped_mixing
from gradwire.tracking.memo import OutcomeMemo
from gradwire.tracking.mode import Args, OpHandler, TrackingMode, open_modes
from gradwire.tracking.state import BatchState, ForwardState
from gradwire.tracking.tag_store import TagStore, TracedTagStore
from gradwire.tracking.tags import CONSTANT
from gradwire.tracking.tracker import EagerTracker, TracedTracker
from gradwire.tracking.untagged_tensors import NodeRole, UntrackedGraph


class UseHandlerFactory(NamedTuple):
    """The `HandlerFactory` of a batch."""

    batch: BatchState
    reduction: RowReduction
    silence: EagerSilence
    memo: OutcomeMemo
    handler: type[EagerUseHandler] = EagerUseHandler

    def eager(self, tags: TagStore, forward: ForwardState) -> OpHandler:
        batch, reduction, silence, memo, handler = self
        graphs = [
            UntrackedGraph(batch, tags, functools.partial(_role_of, reduction, by_owner))
            for by_owner in (False, True)
        ]
        tracker = EagerTracker(batch, forward, tags, *graphs)
        return handler(tracker, silence, reduction, memo)

    def traced(self, tags: TagStore, forward: ForwardState) -> OpHandler:
        batch, reduction, silence, *_ = self
        number = graph_objects.number_tensor(graph_objects.register(reduction), keep_alive=True)
        tracker = TracedTracker(batch, forward, TracedTagStore(tags))
        recorder = TracedUseRecorder(
            tracker, Silence(silence.flags, batch, silence.varies_anywhere), number
        )
        return UseHandler(TracedDerivedTensors(recorder), reduction)


def _role_of(reduction: RowReduction, by_owner: bool, node: Any) -> NodeRole:
    """Say what a node is to a batch. With `by_owner`, only uses that tell examples apart count."""
    # The node of an `autograd.Function` is its `ctx`.
    if not is_node_of(node, UseNode) or node.reduction.batch.model is not reduction.batch.model:
        return NodeRole.OTHER
    if isinstance(node.record, (GradientTrap, PlainGradient)):
        return NodeRole.SELF_CHECKING
    if by_owner and not needs_owners(node.record, node.reduction):
        return NodeRole.OTHER
    return NodeRole.PARAMETER_USE if node.reduction is reduction else NodeRole.EARLIER_USE


def _active_modes() -> list[TrackingMode]:
    return [mode for mode in open_modes() if not mode.paused]


def _check_recomputed(derived: DerivedTensors, results: Args) -> None:
    """Refuse mixing that shows only in a graph, which a checkpoint's first run does not make."""
    if not escaped_mixing.is_excused(running_node()):
        escaped_mixing.refuse_gradients(derived.recorder.tracker, op_tensors(results, {}))


def run_reentrant_checkpoint(
    apply: ApplyCheckpoint, function: Callable[..., Any], args: Args
) -> Any:
    """Run a reentrant checkpoint so that tracked tensors can be among its arguments and results."""
    modes = _active_modes()
    if len(modes) != 1 or not torch.is_grad_enabled():
        return apply(function, args)
    (mode,) = modes
    # As an argument, a parameter would get its gradient past its gate. A view of it is derived.
    args = tuple(a.view_as(a) if isinstance(mode.tags.get(a), ParameterTag) else a for a in args)
    if not isinstance(mode.eager, EagerUseHandler):
        return apply(function, args)

    def step(function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of `reentrant` under the present mode, which a recomputation replaces."""
        (mode,) = _active_modes()
        assert isinstance(mode.eager, EagerUseHandler)
        return mode.unseen(function, mode.eager.derived, *args)

    entering = step(reentrant.find_derived, args)
    leaving: list[reentrant.PackedTensor] = []
    returns_tuple: bool | None = None  # known after the first run

    def run(*packed: Any) -> Any:
        nonlocal returns_tuple
        out = function(*step(reentrant.unpack, packed, entering))
        results = out if isinstance(out, tuple) else (out,)
        if returns_tuple is None:
            returns_tuple = results is out
            leaving.extend(step(reentrant.find_derived, results))
        else:
            step(_check_recomputed, results)
        return step(reentrant.pack, results, leaving) if leaving else out

    out = apply(run, step(reentrant.pack, args, entering))
    results = step(reentrant.unpack, out if isinstance(out, tuple) else (out,), leaving)
    for result in results:  # a constant's `grad_fn` is now the checkpoint's, which may hide uses
        if isinstance(result, Tensor) and mode.tags.get(result) is None:
            mode.tags.set(result, CONSTANT)
    if not leaving:
        return out
    return results if returns_tuple else results[0]
