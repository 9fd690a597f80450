"""The mode of a routed batch: follows examples through ops, and routes each use of a weight."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from gradwire.core.calls import Proceed
from gradwire.core.errors import RoutingError
from gradwire.core.passage import Step
from gradwire.core.private.dispatch import PASS_THROUGH, running_function, version_of
from gradwire.ops import Call
from gradwire.ops.norms import RUNNING
from gradwire.routing import boundary, derived, marks, opening, overwrites
from gradwire.routing.derived import Derived, Weight
from gradwire.routing.follow import RULES, unknown
from gradwire.routing.follow.links import Each, join
from gradwire.routing.follow.pointwise import ARITHMETIC, BROADCASTING, COPYING, DETACHING, STRETCHING
from gradwire.routing.follow.rows import SHARED, UNKNOWN, Fault, Rows, tensors_in
from gradwire.routing.follow.shapes import RESHAPING
from gradwire.routing.follow.tracks import SEVERAL, Shape, Track, filled, on_host
from gradwire.routing.gates import Leaf
from gradwire.routing.meeting import meet
from gradwire.routing.plan import Plan
from gradwire.routing.scope import Scope
from gradwire.routing.setting import Setting
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.side import Side
from gradwire.routing.sites import Site
from gradwire.routing.traced import traced_side

_FIRST_ONLY = COPYING | STRETCHING | RESHAPING
_ELEMENTWISE = (BROADCASTING | COPYING) - DETACHING
_ROW_BY_ROW = ARITHMETIC | {"linear"}
_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_")


class Tracker(Scope):
    """A tensor's tag is `Rows` if it carries examples, a `Weight`, or missing for a constant."""

    def __init__(self, setting: Setting, plan: Plan, ticket: Tensor) -> None:
        super().__init__(setting, setting.gates)
        self.setting, self.plan, self.ticket = setting, plan, ticket
        self.tokens = True  # whether to follow the first input's token positions
        self.unchecked: list[tuple[Rows, Shape, Shares, str]] | None = None
        """Uses to check when late weights come; `None` if all the weights are there."""
        self.first_inputs: list[Any] = []
        self.overwritten: tuple[int, ...] = ()  # see `derived.check_aliases`
        self.opaque: tuple[str, ...] = ()  # custom Functions that have read live examples

    def twin(self) -> Self:
        twin = type(self)(self.setting, self.plan, self.ticket)
        twin.tokens = self.tokens
        return twin

    def tag_of(self, value: Any) -> Any:
        """Return an argument's tag."""
        tag = getattr(value, self.key, None)
        if tag is SHARED:
            return None
        if torch.compiler.is_dynamo_compiling():
            return tag
        if tag is None:
            if self.opaque and isinstance(value, Tensor) and (node := value.grad_fn) is not None:
                name = type(node).__name__.removesuffix("Backward")
                return (
                    Rows(None, (), True, (), Fault(UNKNOWN, name, True))
                    if name in self.opaque
                    else None
                )
        elif type(tag) is Derived and tag.version not in (-1, version_of(value)):
            return None  # changed through an alias; its gradient will meet the trap
        return tag

    def rows_of(self, value: Any) -> Rows | None:
        tag = self.tag_of(value) if isinstance(value, Tensor) else None
        return tag if isinstance(tag, Rows) else None

    def weight_of(self, value: Any) -> Weight | None:
        """Return an argument's tag if it is a routed parameter or computed from one alone."""
        tag = self.tag_of(value) if isinstance(value, Tensor) else None
        return tag if isinstance(tag, (Leaf, Derived)) else None

    def place(self, op: str) -> str:
        return op if torch.compiler.is_dynamo_compiling() else self.setting.place(op)

    def confirm(self, guesses: tuple[str, ...]) -> None:
        self.plan.confirmed += tuple(g for g in guesses if g not in self.plan.confirmed)

    def doubt(self, track: Track, op: str) -> None:
        ids = track.ids
        if ids is not None and not on_host(ids) and self.inside and not self.setting.allow_mixing:
            self.plan.doubts.append(
                ((ids == SEVERAL).any(), f"{op} mixes examples. {boundary.ALLOW}")
            )

    def _unchanged(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows | None:
        """Return the first operand's tag if the result simply has it too: the commonest case."""
        key, x = self.key, args[0]
        rows = getattr(x, key, None)
        if type(rows) is not Rows or self.opaque or not torch.is_grad_enabled():
            return None
        for other in (*args[1:], *kwargs.values()) if kwargs else args[1:]:
            if isinstance(other, Tensor) and (name != "linear" or getattr(other, key, None)):
                return None
        if name != "linear":
            return rows if x.dtype.is_floating_point else None
        last = x.ndim - 1
        for track in (rows.example, *rows.tokens):
            if track is None or last in track.dims:
                return None
        return rows if len(args) > 1 and args[1].ndim == 2 else None

    def handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _ROW_BY_ROW and args and (rows := self._unchanged(name, args, kwargs)):
            out = func(*args, **kwargs)
            self.tag(out, rows)
            return out
        if kwargs and kwargs.get("out", True) is None:
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        operands = tensors_in(args, kwargs)
        if name in _FIRST_ONLY:
            operands = operands[:1]
        tags = [tag for tag in map(self.tag_of, operands) if tag is not None]
        if name in RUNNING:
            boundary.check_batch_norm(self, Call(name, args, kwargs))
        if not tags and not (name == "copy_" or "out" in kwargs):
            return func(*args, **kwargs)
        recording = torch.is_grad_enabled()
        if not recording and not torch.compiler.is_dynamo_compiling():
            function = running_function()
            if function == PASS_THROUGH and name == "view_as":
                out = func(*args, **kwargs)
                self.tag(out, tags[0])
                return out
            if function is not None:
                self._note_unseen(function, tags)
        if (
            len(tags) == 1
            and name in _ELEMENTWISE
            and type(tags[0]) is Rows
            and "out" not in kwargs
        ):
            out = func(*args, **kwargs)
            if len(operands) == 1 and isinstance(out, Tensor) and out.is_floating_point():
                self.tag(out, tags[0])
                return out
            return self._tagged_result(Call(name, args, kwargs), out, False)
        call = Call(name, args, kwargs)
        if (inner := opening.inside(name)) is not None:
            with self:
                return inner(*args, **kwargs)
        in_place = (name.endswith("_") or bool(kwargs.get("inplace"))) and isinstance(
            call.input, Tensor
        )
        weights = [tag for tag in tags if not isinstance(tag, Rows)]
        if weights and (self.plan.silent or recording or self.recomputable):
            return self._with_weights(func, call, operands, in_place, len(weights) < len(tags))
        return self.run(func, call, operands, in_place)

    def _note_unseen(self, function: str, tags: list[Any]) -> None:
        for tag in tags:
            if not isinstance(tag, Rows):
                derived.origin(tag).unseen = f"the autograd.Function {function}"
            elif tag.live and function not in self.opaque:
                self.opaque += (function,)

    def _with_weights(
        self, func: Any, call: Call, operands: list[Tensor], in_place: bool, data: bool
    ) -> Any:
        own = self.weight_of(call.input)
        if call.name in ("register_hook", "retain_grad") and isinstance(own, Derived):
            return derived.hook_whole(self, call, own)
        if torch.compiler.is_dynamo_compiling():
            derived.check_aliases(self, operands, in_place)
        leaf = isinstance(own, Leaf)
        if (
            leaf and (in_place or call.name in ("register_hook", "retain_grad", "set.data"))
        ) or call.name.startswith("_foreach"):
            return func(*call.args, **call.kwargs)
        if (
            leaf
            and call.name in COPYING
            and call.name not in DETACHING
            and func(*call.args, **call.kwargs) is call.input
        ):
            return call.input
        if data and (result := meet(self, func, call, in_place)) is not None:
            return result[0]
        if "out" in call.kwargs:
            return func(*call.args, **call.kwargs)
        return derived.derive(self, func, call, operands, in_place)

    def run(self, func: Any, call: Call, operands: list[Tensor], in_place: bool) -> Any:
        """Run an op as it is, and tag its results."""
        if call.name in _RESHAPING_IN_PLACE:
            before = getattr(call.input, call.name[:-1])(*call.args[1:], **call.kwargs)
            rows = self.follow(call, before, 0)
            self.tag(func(*call.args, **call.kwargs), rows)
            return call.input
        out = func(*call.args, **call.kwargs)
        if call.name == "set.data":
            self.tag(call.input, self.weight_of(call.input) or self.rows_of(call.args[1]))
        if call.name == "empty_like":
            return out
        return self._tagged_result(call, out, in_place)

    def _tagged_result(self, call: Call, out: Any, in_place: bool) -> Any:
        if in_place:
            results = [call.input]
        else:
            results = [out] if isinstance(out, Tensor) else tensors_in((out,), {})
        if results:
            links = RULES.get(call.name.removesuffix("_"), unknown)(call, results[0], self.rows_of)
            # In place, a result is an operand too: read all the tags before writing any.
            found = [self._joined(call, links, n, t) for n, t in enumerate(results)]
            for tensor, rows in zip(results, found, strict=True):
                if self.weight_of(tensor) is None:
                    self.retag(tensor, rows, in_place or "out" in call.kwargs)
        # To Dynamo, an in-place op's result is another tensor, without the tag.
        return call.input if in_place and isinstance(out, Tensor) else out

    def follow(
        self, call: Call, first: Tensor, index: int, result: Tensor | None = None
    ) -> Rows | None:
        """Return the tag of one of an op's results."""
        links = RULES.get(call.name.removesuffix("_"), unknown)(call, first, self.rows_of)
        return self._joined(call, links, index, first if result is None else result)

    def _joined(self, call: Call, links: Any, index: int, result: Tensor) -> Rows | None:
        rows = join(
            links.links(index) if isinstance(links, Each) else links, result.shape, call.name, self
        )
        if rows is None:
            return None
        if not (result.is_floating_point() or result.is_complex()):
            # Indices and masks carry no gradient: those from several examples count as constants.
            return rows.alive(False) if rows.fault is None and rows.example is not None else None
        return rows.alive(False) if call.name in DETACHING and torch.is_grad_enabled() else rows

    def fits(self, call: Call, operand: Tensor, out: Tensor, rows: Rows) -> bool:
        """Whether an operand's example axis is known, or is a guess that agrees with the result."""
        own = self.rows_of(operand)
        if own is None or not own.hint:
            return own is not None
        links: Any = RULES[call.name.removesuffix("_")](call, out, self.rows_of)
        links = links.links(0) if isinstance(links, Each) else links
        alone = join([link for link in links if link[0] is operand], out.shape, call.name, self)
        return (
            alone is not None
            and alone.example is not None
            and rows.example is not None
            and alone.example.same(rows.example)
        )

    def retag(self, tensor: Tensor, rows: Rows | None, in_place: bool) -> None:
        """Tag a result. If it was overwritten with other examples, so were its aliases."""
        if in_place:
            overwrites.note(self, tensor, rows)
        if rows is not None or getattr(tensor, self.key, None) is not None:
            self.tag(tensor, rows)

    def admit(
        self, rows: Rows, shape: Shape, first: Shares, claims: Sequence[Shares], op: str
    ) -> Rows:
        """Check that weights can apply to these rows, and return the tag of the result."""
        plan, claims = self.plan, [shares for shares in claims if shares.regions != (FREE,)]
        if not claims:
            return rows.alive(True) if self.recomputable else rows
        if rows.fault is not None and rows.example is not None and not self.setting.allow_mixing:
            raise RoutingError(
                f"Parameter {first.name!r}, in {op}, cannot be routed: {rows.fault}. {boundary.advice(rows.fault)}"
            )
        if rows.example is not None and rows.example.ids is not None:
            rows = rows._replace(example=filled(rows.example, shape))
        if rows.guesses:
            plan.relied += tuple(g for g in rows.guesses if g not in plan.relied)
        plan.recorded = True
        if not torch.compiler.is_dynamo_compiling():
            for shares in claims:
                plan.check(rows, shape, shares, op)
                if self.unchecked is not None:
                    self.unchecked.append((rows, tuple(shape), shares, op))
        return rows.alive(True)

    def side(
        self,
        site: Site,
        saved: Sequence[Tensor],
        results: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Return aliases of `results` whose gradients also teach `targets`, as `site` says."""
        if torch.compiler.is_dynamo_compiling():
            return traced_side(site, self.ticket, saved, results, targets)  # type: ignore[no-any-return]
        return Side.apply((site, self.plan, saved, len(results)), *results, *targets)  # type: ignore[no-any-return]

    def mark(self, tensor: Tensor, tag: Any) -> None:
        if self.weight_of(tensor) is not None:  # exact without an axis
            return
        if isinstance(tag, Rows):
            marks.count(self.plan, tag)
            if not torch.compiler.is_dynamo_compiling():
                self.plan.check_sizes()
            old = self.rows_of(tensor)
            tag = tag.alive(tensor.requires_grad or (old is not None and old.live))
        self.tag(tensor, tag)

    def outermost(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return boundary.outermost(self, proceed, args, kwargs)

    def across(self, tensors: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        if self.paused:
            return step(tensors, True)
        self.paused = True
        try:
            tags = [self.tag_of(t) for t in tensors]
            plain = all(tag is None or isinstance(tag, Rows) for tag in tags)
            crossed = step(tensors, True) if plain else derived.step_across(self, tensors, step)
            for tensor, tag in zip(crossed, tags, strict=True):
                if isinstance(tag, Rows):
                    self.tag(tensor, tag)
            return crossed
        finally:
            self.paused = False
