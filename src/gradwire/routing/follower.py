"""Read tensors' tags, and tag an op's results by its rule."""

from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.dispatch import version_of
from gradwire.ops import Call
from gradwire.routing import boundary, overwrites
from gradwire.routing.derived import Derived, Weight
from gradwire.routing.follow import RULES, unknown
from gradwire.routing.follow.links import Each, join
from gradwire.routing.follow.pointwise import DETACHING
from gradwire.routing.follow.rows import Rows, tensors_in
from gradwire.routing.follow.shapes import RESHAPING_IN_PLACE
from gradwire.routing.follow.tracks import SEVERAL, Track, on_host
from gradwire.routing.gates import Leaf
from gradwire.routing.plan import Plan
from gradwire.routing.scope import Scope
from gradwire.routing.setting import Setting
from gradwire.routing.unseen import Unseen


class Follower(Scope):
    """A tensor's tag is `Rows` if it carries examples, a `Weight`, or missing for a constant."""

    def __init__(self, setting: Setting, plan: Plan) -> None:
        super().__init__(setting, setting.gates)
        self.setting, self.plan = setting, plan
        self.unseen = Unseen(plan)

    def tag_of(self, value: Any) -> Any:
        """Return an argument's tag."""
        tag = getattr(value, self.key, None)
        if isinstance(tag, (bool, str)):  # SHARED or CONSTANT
            return None
        if torch.compiler.is_dynamo_compiling():
            return tag
        if tag is None:
            if isinstance(value, Tensor) and (node := value.grad_fn) is not None:
                return self.unseen.tag(node)
        elif type(tag) is Derived and tag.version not in (-1, version_of(value)):
            return None  # changed through an alias; its gradient will meet the trap
        return tag

    def close(self) -> None:
        super().close()
        self.unseen.clean.clear()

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

    def align(self, sequences: tuple[int, ...]) -> None:
        self.plan.aligned += tuple(s for s in sequences if s not in self.plan.aligned)

    def doubt(self, track: Track, op: str) -> None:
        ids = track.ids
        if ids is not None and not on_host(ids) and self.inside and not self.setting.allow_mixing:
            self.plan.doubts.append(
                ((ids == SEVERAL).any(), f"{op} mixes examples. {boundary.ALLOW}")
            )

    def unchanged(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows | None:
        """Return the first operand's tag if the result simply has it too: the commonest case."""
        x = args[0]
        rows = getattr(x, self.key, None)
        if type(rows) is not Rows or not torch.is_grad_enabled():
            return None
        for other in (*args[1:], *kwargs.values()) if kwargs else args[1:]:
            if isinstance(other, Tensor) and (name != "linear" or self.tag_of(other)):
                return None
        if name != "linear":
            return rows if x.dtype.is_floating_point else None
        last = x.ndim - 1
        for track in (rows.example, *rows.tokens):
            if track is None or last in track.dims:
                return None
        return rows if len(args) > 1 and args[1].ndim == 2 else None

    def run(self, func: Any, call: Call, operands: list[Tensor], in_place: bool) -> Any:
        """Run an op as it is, and tag its results."""
        if call.name in RESHAPING_IN_PLACE:
            before = getattr(call.input, call.name[:-1])(*call.args[1:], **call.kwargs)
            rows = self.follow(call, before, 0)
            self.tag(func(*call.args, **call.kwargs), rows)
            return call.input
        out = func(*call.args, **call.kwargs)
        if call.name == "set.data":
            self.tag(call.input, self.weight_of(call.input) or self.rows_of(call.args[1]))
        if call.name == "empty_like":
            return out
        return self.tagged_result(call, out, in_place)

    def tagged_result(self, call: Call, out: Any, in_place: bool) -> Any:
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
        if own is None or not own.hint():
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
