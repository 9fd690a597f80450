"""The `TorchFunctionMode` of a batch. It only dispatches: to an eager or to a traced handler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradwire.core import calls
from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import OPEN, Identity
from gradwire.torch_compat import dynamo, dynamo_modes
from gradwire.torch_compat.function_modes import off_the_stack
from gradwire.tracking.op_rules.spec import Kind, OpSpec
from gradwire.tracking.op_rules.table import OP_OF, name_of, op_named
from gradwire.tracking.state import ForwardState
from gradwire.tracking.tag_store import TagStore
from gradwire.tracking.tags import ExampleTag

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_METADATA = Kind.METADATA  # a global is faster to read than a member of an enum
_has_traced = False


class CalledModule(NamedTuple):
    """A module whose call may be an outermost one, which comes straight from the user's code.

    Attributes:
        is_model: Whether it is the whole model.
        first_argument: The name of its `forward`'s first parameter.
        prepare: Tags its parameters. It is called before an eager outermost call.
    """

    is_model: bool
    first_argument: str
    prepare: Callable[[TagStore], None]


class OpHandler(ABC):
    """What a mode hands its work to. That mode does not see the ops of these methods."""

    @abstractmethod
    def run(self, op: OpSpec, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Run an op."""

    @abstractmethod
    def apply_identity(self, tensors: Sequence[Tensor], identity: Identity) -> Sequence[Tensor]:
        """Do `core.open_batches.apply_identity`."""

    def ignores_call(self) -> bool:
        """Whether the outermost call that is about to start can run unseen."""
        return False

    def enter_model(self, module: CalledModule, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Take in the inputs of an outermost call, and return the arguments to call it with."""
        return args, kwargs

    def check_outputs(self, output: Any) -> None:  # noqa: B027
        """Take in what an outermost call has returned."""

    def leave_model(self) -> None:  # noqa: B027
        """Undo `enter_model`, also after an error."""

    def mark(self, tensor: Tensor, tag: ExampleTag | str) -> Tensor:
        """Do `gw.mark_examples`."""
        return tensor

    def close(self) -> None:  # noqa: B027
        """Let go of tensors and graphs, as the mode closes."""


MakeHandlers = Callable[[TagStore, ForwardState], tuple[OpHandler, OpHandler]]
"""Returns the handler of eager code, and the handler of code that Dynamo is tracing."""


@dynamo.trace_time_constant
def _begin_tracing() -> None:
    """Get Dynamo ready. Call this wherever a traced graph may start."""
    global _has_traced
    if torch.__version__ < "2.13":
        raise RoutingError(
            f"Routing under torch.compile needs torch 2.13 or later; this is {torch.__version__}. "
            "Upgrade, or run routed batches without compiling."
        )
    dynamo_modes.patch_dynamo()
    _has_traced = True


class TrackingMode(TorchFunctionMode):
    """Sees each op in one thread, from `open` to `close`.

    `owner` identifies the attachment to a model. Of an owner's open modes, the last one counts.
    """

    def __init__(
        self, owner: object, make_handlers: MakeHandlers, tags: TagStore, forward: ForwardState
    ) -> None:
        super().__init__()
        self.owner, self.tags, self.forward = owner, tags, forward
        self.eager, self.traced = make_handlers(tags, forward)
        self.paused = False
        self._make_handlers = make_handlers
        self._outer: tuple[TrackingMode, ...] = ()

    def open(self) -> None:
        """Start to see this thread's ops."""
        self.tags.open()
        self._outer = open_modes()
        OPEN.batches = (*[mode for mode in self._outer if mode.owner is not self.owner], self)
        TorchFunctionMode.__enter__(self)

    def close(self) -> None:
        """Stop, and take the tags off."""
        TorchFunctionMode.__exit__(self, None, None, None)
        OPEN.batches, self._outer = self._outer, ()
        self.tags.close()
        self.eager.close()

    def for_recomputation(self, in_model: bool) -> "TrackingMode":
        """Return a mode that does what this one does, for a checkpoint's recomputation."""
        forward = ForwardState(in_model, is_recomputation=True)
        return TrackingMode(self.owner, self._make_handlers, self.tags, forward)

    @dynamo.inline_only_recursively
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if is_dynamo_compiling():
            _begin_tracing()
            op, handler = op_named(name_of(func)), self.traced
            func = dynamo_modes.traceable(func, op.name)
            if op.name == dynamo.CHECKPOINT_OP:
                return func(dynamo.with_side_effects(self._seeing(args[0])), *args[1:], **kwargs)
            if op.kind is _METADATA:
                return func(*args, **kwargs)
        else:
            op, handler = OP_OF[func], self.eager
            # A compiled graph has the handler's work built in, yet its ops come by when it runs.
            if op.kind is _METADATA or (_has_traced and dynamo.in_compiled_graph(calls.BOUNDARY)):
                return func(*args, **kwargs)
        if op.body is not None:
            return self._seeing(op.body)(*args, **kwargs)
        return handler.run(op, func, args, kwargs)

    def _seeing(self, body: Callable[..., T]) -> Callable[..., T]:
        """Wrap a function so that this mode sees its ops. PyTorch pops a mode while it runs."""

        def run(*args: Any, **kwargs: Any) -> T:
            with self:
                return body(*args, **kwargs)

        return run

    @dynamo.inline_only_recursively
    def unseen(self, function: Callable[..., T], *args: Any) -> T:
        """Call gradwire's own code. The mode does not see it, and Dynamo starts no graph in it."""
        return self._call_paused(function, *args)

    def _call_paused(self, function: Callable[..., T], *args: Any) -> T:
        before, self.paused = self.paused, True
        try:
            if is_dynamo_compiling():
                return function(*args)
            # Any mode on the stack turns off fast paths, as in `torch/nn/modules/transformer.py`.
            with off_the_stack(self):
                return function(*args)
        finally:
            self.paused = before

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Let a block of eager code run unseen."""
        before, self.paused = self.paused, True
        try:
            with off_the_stack(self):
                yield
        finally:
            self.paused = before

    @dynamo.inline_only_recursively
    def _handler(self) -> OpHandler:
        return self.traced if is_dynamo_compiling() else self.eager

    def call_module(
        self, module: CalledModule, proceed: calls.Proceed, args: Args, kwargs: Kwargs
    ) -> Any:
        """Run a module's `forward`. If the call is an outermost one, examples enter there."""
        if is_dynamo_compiling():
            _begin_tracing()
        elif not self.forward.in_model:
            self.unseen(module.prepare, self.tags)
        if self.forward.in_model:
            return proceed(args, kwargs)
        self.forward.in_model = True
        try:
            if self._handler().ignores_call():
                return self._call_paused(proceed, args, kwargs)
            args, kwargs = self.unseen(self._handler().enter_model, module, args, kwargs)
            output = proceed(args, kwargs)
            self.unseen(self._handler().check_outputs, output)
            return output
        finally:
            self.forward.in_model = False
            self.unseen(self._handler().leave_model)

    def mark(self, tensor: Tensor, tag: ExampleTag | str) -> Tensor:
        """Take the user's word for a tensor's example axis."""
        return self.unseen(self._handler().mark, tensor, tag)

    def apply_identity(self, tensors: Sequence[Tensor], identity: Identity) -> Sequence[Tensor]:
        """See `core.open_batches`."""
        if self.paused:
            return identity(tensors, True)
        return self.unseen(self._handler().apply_identity, tensors, identity)


def open_modes() -> tuple[TrackingMode, ...]:
    """Return this thread's open modes, outermost first."""
    return cast("tuple[TrackingMode, ...]", OPEN.batches)


def mode_of(owner: object) -> TrackingMode | None:
    """Return an attachment's open mode in this thread, if it has one."""
    for mode in open_modes():
        if mode.owner is owner:
            return mode
    return None
