"""The mode of a routed batch: follows examples through ops, and routes each use of a weight."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from gradwire.core.calls import Proceed
from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import Identity as Step
from gradwire.core.private.dispatch import PASS_THROUGH, running_function
from gradwire.ops import Call
from gradwire.ops.norms import RUNNING
from gradwire.routing import (
    aliases,
    boundary,
    derived,
    escapes,
    marks,
    observing,
    opening,
    overwrites,
)
from gradwire.routing.derived import Derived
from gradwire.routing.fixtures import Fixtures
from gradwire.routing.follow.pointwise import (
    ARITHMETIC,
    BROADCASTING,
    COPYING,
    DETACHING,
    STRETCHING,
)
from gradwire.routing.follow.rows import CONSTANT, Rows, tensors_in
from gradwire.routing.follow.shapes import RESHAPING
from gradwire.routing.follow.tracks import Shape, filled
from gradwire.routing.follower import Follower
from gradwire.routing.gates import Leaf
from gradwire.routing.meeting import meet
from gradwire.routing.plan import Plan
from gradwire.routing.scope import Callee
from gradwire.routing.setting import Setting
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.side import Side
from gradwire.routing.sites import Site
from gradwire.routing.traced import traced_side

_FIRST_ONLY = COPYING | STRETCHING | RESHAPING
_ELEMENTWISE = (BROADCASTING | COPYING) - DETACHING
_ROW_BY_ROW = ARITHMETIC | {"linear"}


class Tracker(Follower):
    """Decides, op by op, between following examples and routing a weight."""

    def __init__(self, setting: Setting, plan: Plan, ticket: Tensor) -> None:
        super().__init__(setting, plan)
        self.ticket = ticket
        self.rerun = False  # whether this is a checkpoint's recomputation
        self.tokens = True  # whether to follow the first input's token positions
        self.unchecked: list[tuple[Rows, Shape, Shares, str]] | None = None
        """Uses to check when late weights come; `None` if all the weights are there."""
        self.fixtures = Fixtures(setting.model, setting.buffers)
        self.first_inputs: list[Any] = []
        self.overwritten: tuple[int, ...] = ()  # see `aliases.before_use`

    def twin(self) -> Self:
        twin = type(self)(self.setting, self.plan, self.ticket)
        twin.tokens, twin.unseen.start, twin.rerun = self.tokens, self.unseen.start, True
        return twin

    def handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _ROW_BY_ROW and args and (rows := self.unchanged(name, args, kwargs)):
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
        if not tags and "out" not in kwargs:
            out = func(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                if isinstance(out, Tensor) and out.requires_grad:
                    self.tag(out, CONSTANT)  # past a graph break, its graph says nothing
            elif not self.inside:
                self.fixtures.note(name, operands, out)
            return out
        recording = torch.is_grad_enabled()
        if not recording and not torch.compiler.is_dynamo_compiling():
            function = running_function()
            if function == PASS_THROUGH and name == "view_as":
                out = func(*args, **kwargs)
                self.tag(out, tags[0])
                return out
            for tag in tags if function is not None else ():
                if not isinstance(tag, Rows):
                    derived.origin(tag).unseen = f"the autograd.Function {function}"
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
            return self.tagged_result(Call(name, args, kwargs), out, False)
        call = Call(name, args, kwargs)
        if (inner := opening.inside(name)) is not None:
            with self:
                return inner(*args, **kwargs)
        in_place = (name.endswith("_") or bool(kwargs.get("inplace"))) and isinstance(
            call.input, Tensor
        )
        if in_place and not torch.compiler.is_dynamo_compiling():
            overwrites.prepare(self, call.input)
        weights = [tag for tag in tags if not isinstance(tag, Rows)]
        edits = (in_place or name == "set.data") and isinstance(self.weight_of(call.input), Derived)
        if weights and (self.plan.silent or recording or self.recomputable or edits):
            return self._with_weights(func, call, operands, in_place, len(weights) < len(tags))
        return self.run(func, call, operands, in_place)

    def _with_weights(
        self, func: Any, call: Call, operands: list[Tensor], in_place: bool, data: bool
    ) -> Any:
        own = self.weight_of(call.input)
        if call.name in ("register_hook", "retain_grad") and isinstance(own, Derived):
            return observing.hook_whole(self, call, own)
        in_place = in_place or (call.name == "set.data" and isinstance(own, Derived))
        aliases.before_use(self, operands, in_place, data)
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
        if self.inside and not torch.compiler.is_dynamo_compiling():
            boundary.check_plain(self, operands)
        if data and (result := meet(self, func, call, in_place)) is not None:
            escapes.resolve(self, operands)
            return result[0]
        if "out" in call.kwargs:
            return func(*call.args, **call.kwargs)
        out = aliases.derive_aliased(self, func, call, operands, in_place)
        if not self.inside and not torch.compiler.is_dynamo_compiling():
            self.fixtures.note_weight([(t, self.weight_of(t) is not None) for t in operands], out)
        return out

    def admit(
        self, rows: Rows, shape: Shape, first: Shares, claims: Sequence[Shares], op: str
    ) -> Rows:
        """Check that weights can apply to these rows, and return the tag of the result."""
        plan, claims = self.plan, [shares for shares in claims if shares.regions != (FREE,)]
        if not claims:
            return rows.alive(True) if self.recomputable else rows
        if rows.fault is not None and rows.example is not None and not self.setting.allow_mixing:
            raise RoutingError(
                f"Parameter {first.name!r}, in {op}, cannot be routed: {rows.fault}. "
                + boundary.advice(rows.fault)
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
            self.plan.traced = True
            return traced_side(site, self.ticket, saved, results, targets)  # type: ignore[no-any-return]
        return Side.apply((site, self.plan, saved, len(results)), *results, *targets)  # type: ignore[no-any-return]

    def mark(self, tensor: Tensor, tag: Any) -> Tensor:
        if self.weight_of(tensor) is not None:
            if not isinstance(tag, Rows):
                return tensor
            zeros = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            return tensor + self.mark(zeros, tag)  # here the weight meets its examples
        if isinstance(tag, Rows):
            marks.count(self.plan, tag)
            if not torch.compiler.is_dynamo_compiling():
                self.plan.check_sizes()
            old = self.rows_of(tensor)
            tag = tag.alive(tensor.requires_grad or (old is not None and old.live))
        self.tag(tensor, tag)
        return tensor

    def outermost(
        self, callee: Callee, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return boundary.outermost(self, callee, proceed, args, kwargs)

    def apply_identity(self, tensors: Sequence[Tensor], step: Step) -> Sequence[Tensor]:
        if self.paused:
            return step(tensors, True)
        self.paused = True
        try:
            tags = [self.tag_of(t) for t in tensors]
            plain = all(tag is None or isinstance(tag, Rows) for tag in tags)
            crossed = step(tensors, True) if plain else observing.step_across(self, tensors, step)
            for tensor, tag in zip(crossed, tags, strict=True):
                if isinstance(tag, Rows):
                    self.tag(tensor, tag)
            return crossed
        finally:
            self.paused = False
