"""Say which examples teach which parameters."""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor, nn

from gradwire.core.arguments import brief, check_callable, check_flag, check_int, check_number
from gradwire.core.distributed.pipelines import Model, stages_of
from gradwire.core.errors import RoutingError
from gradwire.core.handles import Handle
from gradwire.core.modules.names import unwrap
from gradwire.core.optimizers.hooks import keep_still
from gradwire.engine.attachment import ModelAttachment, mixing_modules
from gradwire.engine.stage_regions import StageInventory, refuse_unmatched
from gradwire.routing.batch import Batch, Weights
from gradwire.routing.idle import idle_entries
from gradwire.routing.partitioning import partition_parameters
from gradwire.routing.pipeline_batch import PipelineBatch
from gradwire.routing.summary import Summary, summarise
from gradwire.routing.unrouted import unrouted
from gradwire.routing.verify import verify
from gradwire.selection import REST, Inventory, Region, Where
from gradwire.selection.regions import snapshot


class Router(Handle):
    """The handle that `route` returns.

    Attributes:
        model: The model, without PyTorch's wrappers. In a pipeline, this rank's first part.
        regions: The regions by name, as given.
    """

    def __init__(
        self,
        model: Model,
        regions: Mapping[str, Region],
        batch_dim: int,
        allow_mixing: bool | Where,
        hold_idle: bool,
    ) -> None:
        super().__init__()
        if (
            not isinstance(regions, Mapping)
            or not regions
            or not all(isinstance(n, str) for n in regions)
        ):
            raise RoutingError(
                "gw.route takes a dict from names to regions, such as "
                f"{{'forget': region, 'general': gw.REST}}; got {brief(regions)}."
            )
        batch_dim = check_int(batch_dim, "batch_dim", RoutingError)
        hold_idle = check_flag(hold_idle, "hold_idle", RoutingError)
        if isinstance(model, nn.DataParallel):
            raise RoutingError(
                "nn.DataParallel splits a batch across threads that a router cannot follow. "
                "Use DistributedDataParallel."
            )
        self._stages = stages_of(model)
        parts: list[Any] = [stage.submod for stage in self._stages] or [model]
        self.model, self.regions = unwrap(parts[0]), dict(regions)
        self._inventory = StageInventory if self._stages else Inventory
        self._names = list(regions)
        self._examples = [0] * len(regions)
        self._lock = threading.Lock()
        # The regions are resolved again when the model changes.
        self._copied = {name: snapshot(region) for name, region in regions.items()}
        self._can_be_silenced: set[str] = set()
        if self._stages:
            refuse_unmatched(self._stages, [r for r in self._copied.values() if r is not REST])
        self._attachments: list[ModelAttachment] = []
        with ExitStack() as stack:
            for part in parts:
                partition = functools.partial(
                    partition_parameters, part, self._copied, {}, self._inventory
                )
                mixing = mixing_modules(part, allow_mixing)
                attachment = ModelAttachment(part, partition, batch_dim, mixing)
                stack.callback(attachment.remove)
                self._attachments.append(attachment)
                if hold_idle:
                    idle = functools.partial(idle_entries, attachment.gates)
                    stack.callback(keep_still(idle, attachment))
            self._attachment = self._attachments[0]
            self._undo = stack.pop_all()

    def batch(self, weights: Weights | None = None, *, silence: Weights | None = None) -> Batch:
        """Return the context manager in which to run one batch's forward.

        The backward may come inside the block or after it. Weights are copied at once.

        Args:
            weights: For each region, how much each example teaches it: one number, one per
                example, or `per_token(w)`; bool or any finite real. A region left out here must
                get its weights from `Batch.assign`.
            silence: For some regions, bool weights. Those examples or tokens compute as if the
                region's entries were zero, and teach it nothing.
        """
        if self._stages:
            batch: Batch = PipelineBatch(
                self._stages, self._attachments, self._names, weights, silence, self._count
            )
        else:
            batch = Batch(self._attachment, self._names, weights, silence, self._count)
        if unchecked := [name for name in silence or () if name not in self._can_be_silenced]:
            for attachment in self._attachments:
                inventory = self._inventory(attachment.model.module)
                for name in unchecked:
                    inventory.check_can_be_zeroed(self._copied[name])
            self._can_be_silenced.update(unchecked)
        return batch

    def _count(self, more: list[int]) -> None:
        with self._lock:
            self._examples = [a + b for a, b in zip(self._examples, more, strict=True)]

    def unrouted(self) -> AbstractContextManager[None]:
        """Return a context manager in which every parameter learns as usual.

        It is for penalties and plain steps, and may stand inside a batch.
        """
        return unrouted(*self._attachments)

    def summary(self) -> Summary:
        """Return each region's parameters, entries, examples taught and present gradient norm."""
        for attachment in self._attachments:
            attachment.follow_model()
        gates = [gates for attachment in self._attachments for gates in attachment.gates]
        return summarise(self._names, gates, self._examples)

    def verify(
        self,
        fn: Callable[[], Tensor],
        weights: Weights,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Compare routing with one plain backward per region.

        Gradients, buffers, the random generators and `summary` are left as they were.

        Args:
            fn: Runs the forward and returns one loss per example. It is called more than once.
            weights: As for `batch`, one number or one per example.
            rtol: The error allowed, relative to each parameter's own largest gradient entry.
                By default it follows the precision of the parameters and of the losses.
            atol: The absolute error allowed. By default, the rounding of the largest gradient.

        Raises:
            RoutingError: Naming the parameters that differ.
        """
        check_callable(fn, "verify's fn", RoutingError)
        if self._stages:
            raise RoutingError("verify needs the whole model. Run it before you split the model.")
        for name, bound in (("rtol", rtol), ("atol", atol)):
            if bound is not None:
                check_number(bound, f"verify's {name}", RoutingError, minimum=0, finite=False)
        verify(self.model, self._attachment, self._names, weights, fn, rtol, atol)


def route(
    model: Model,
    regions: Mapping[str, Region],
    *,
    batch_dim: int = 0,
    allow_mixing: bool | Where = False,
    hold_idle: bool = False,
) -> Router:
    """Let each batch say which of its examples or tokens teach which regions.

    A region gets the gradient of `sum(w[i] * loss[i])` for its own weights `w`, all regions in one
    backward. Gradients of activations and inputs stay whole; entries in no region learn as usual.

    Args:
        model: Any model, wrapped or not; or a pipeline's stages on this rank. It is not edited.
        regions: Regions by name, which may not overlap. `REST` is what the others leave.
        batch_dim: The example axis of the first tensor input of each outermost call.
        allow_mixing: Accept ops that mix examples, such as BatchNorm in training: everywhere, or
            only inside the modules that a `where` names. A weight then scales its example's rows,
            which also carry the gradient of the others' losses.
        hold_idle: Keep a region still in an optimizer step for which its gradient is all zero, in
            spite of momentum and weight decay.
    """
    return Router(model, regions, batch_dim, allow_mixing, hold_idle)
