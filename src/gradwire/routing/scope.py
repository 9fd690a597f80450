"""A torch function mode that tags tensors for the length of a block, in one thread."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.core import calls
from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import OPEN
from gradwire.core.open_batches import Identity as Step
from gradwire.core.private import attributes, compiler, detours
from gradwire.core.private.dispatch import off_the_stack
from gradwire.ops import name_of
from gradwire.routing.follow.inert import INERT
from gradwire.routing.gates import Gates

_lock = threading.Lock()
_keys: set[str] = set()
_names: dict[Any, str] = {}
_traced: list[bool] = []


@compiler.constant
def begin_tracing() -> None:
    """Get ready for Dynamo. Call it wherever a traced graph may start."""
    if torch.__version__ < "2.13":
        raise RoutingError(
            f"Routing under torch.compile needs torch 2.13 or later; this is {torch.__version__}. "
            "Upgrade, or run routed batches without compiling."
        )
    detours.show_every_op(Scope)
    _traced[:] = [True]


class Callee(NamedTuple):
    """The module of an outermost call: whether it is the whole model, and its first argument."""

    whole: bool
    first: str


class Scope(TorchFunctionMode):
    """Tags are attributes, which Dynamo can trace. Scopes open at once use different names."""

    def __init__(self, owner: object, gates: Sequence[Gates]) -> None:
        super().__init__()
        self.owner, self.gates = owner, gates
        self.key = ""
        self.paused = False
        self.inside = False  # within an outermost call of the model
        self.recomputable = False  # within the first run of a reentrant checkpoint
        self.checkpointed = False
        self._tagged: list[weakref.ref[Tensor]] = []
        self._parameters: list[Tensor] = []
        self._inputs: tuple[Tensor, ...] = ()
        self._left: Any = None
        self._borrowed = False
        self._outer: tuple[Any, ...] = ()

    def handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that is not inert."""
        raise NotImplementedError

    def twin(self) -> Self:
        """Return a new scope that does what this one does, for a checkpoint's recomputation."""
        raise NotImplementedError

    def outermost(
        self, callee: Callee, proceed: calls.Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an outermost call of the model or of one of its modules."""
        return proceed(args, kwargs)

    def apply_identity(self, tensors: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        """Apply a step that changes only gradients; see `core.passage`."""
        return step(tensors, True)

    def mark(self, tensor: Tensor, tag: Any) -> Tensor:
        """Take the user's word for a tensor's example axis."""
        return tensor

    @compiler.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            begin_tracing()
            name = name_of(func)
            if name == "unflatten":  # Dynamo 2.13 cannot trace the method under a mode
                func = torch.unflatten
            if name == compiler.CHECKPOINT_OP:
                return func(
                    compiler.with_side_effects(self._entering(args[0])), *args[1:], **kwargs
                )
            return func(*args, **kwargs) if name in INERT else self.handle(func, name, args, kwargs)
        known = _names.get(func)
        if known is None:
            known = name_of(func)
            if len(_names) < 10_000:  # a library may dispatch a new closure with each call
                _names[func] = known
        # A compiled graph has routing built in, yet its ops come by here when it runs.
        if known in INERT or (_traced and compiler.in_compiled_graph(calls.BOUNDARY)):
            return func(*args, **kwargs)
        return self.handle(func, known, args, kwargs)

    def _entering(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return run

    def tag(self, tensor: Tensor, tag: Any) -> None:
        """Tag a tensor until the scope closes."""
        if torch.compiler.is_dynamo_compiling():
            attributes.allow(tensor)
        else:
            self._tagged.append(weakref.ref(tensor))
        setattr(tensor, self.key, tag)

    def untag(self, tensor: Tensor, old: Any) -> None:
        """Give a tensor back the tag that it had, if any."""
        setattr(tensor, self.key, old)
        self.remember(tensor)

    def remember(self, tensor: Tensor) -> None:
        """Have `close` clean a tensor that enters or leaves a compiled graph."""
        if torch.compiler.is_dynamo_compiling():  # which can neither delete nor refer weakly
            self._inputs += (tensor,)

    def bind(self, gates: Iterable[Gates]) -> None:
        """Tag the tensors that are in these slots now."""
        unbound = [gate for gate in gates if not gate.bound(self.key)]
        if unbound:
            with self.pause():
                self._bind(unbound)

    def _bind(self, gates: Iterable[Gates]) -> None:
        for gate in gates:
            for tensor, leaf in gate.leaves():
                setattr(tensor, self.key, leaf)
                self._parameters.append(tensor)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Let ops through unseen, and let PyTorch take the fast paths that any mode turns off."""
        before, self.paused = self.paused, True
        try:
            if torch.compiler.is_dynamo_compiling():
                yield
            else:
                with off_the_stack(self):
                    yield
        finally:
            self.paused = before

    def survivors(self) -> list[tuple[Tensor, Any]]:
        """List the tensors that this scope tagged and that are still alive, with their tags."""
        if not self.key:
            return list(self._left.items())
        self._tagged = [ref for ref in self._tagged if ref() is not None]
        alive = [
            *self._parameters,
            *self._inputs,
            *(t for ref in self._tagged if (t := ref()) is not None),
        ]
        return [(t, vars(t)[self.key]) for t in alive if self.key in vars(t)]

    def open(self, origin: "Scope | None" = None) -> None:
        """Start in this thread: afresh, or with the tags that `origin` gave."""
        self._borrowed = origin is not None and bool(origin.key)
        if origin is not None and self._borrowed:
            self.key = origin.key
        else:
            with _lock:
                self.key = next(
                    k for n in itertools.count() if (k := f"_gradwire_{n}") not in _keys
                )
                _keys.add(self.key)
        try:
            if origin is None:
                self._bind(self.gates)
            elif not self._borrowed:
                for tensor, tag in origin.survivors():
                    self.tag(tensor, tag)
        except BaseException:
            self._untag()
            raise
        self._outer = OPEN.batches
        # A backward inside a block runs without that block's modes.
        others = [s for s in self._outer if s.owner is not self.owner]
        OPEN.batches = (*others, self)
        TorchFunctionMode.__enter__(self)

    def close(self) -> None:
        """Stop, and take every tag off."""
        TorchFunctionMode.__exit__(self, None, None, None)
        OPEN.batches = self._outer
        self._untag()

    def _untag(self) -> None:
        if self._borrowed:
            self.key = ""
            return
        self._left = WeakIdKeyDictionary() if self.checkpointed else None
        for tensor, tag in self.survivors():
            vars(tensor).pop(self.key, None)
            if self.checkpointed:  # a recomputation may read it from a closure
                self._left[tensor] = tag
        with _lock:
            _keys.discard(self.key)
        self.key, self._tagged, self._parameters, self._outer = "", [], [], ()
        self._inputs = ()
