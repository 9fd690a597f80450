"""The routed gradients of the uses that have no kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import recording
from gradwire.routing.follow.composed import MATRIX
from gradwire.routing.follow.rows import Rows, tensors_in
from gradwire.routing.picks import selected, weighed
from gradwire.routing.plan import MARK, Plan
from gradwire.routing.shares import Shares


class Site(Protocol):
    """One use of routed parameters. Sites are named tuples, so a compiled graph can hold them."""

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        """Return each target's gradient, given the gradients of the use's results."""


def _placed(total: Tensor | None, part: Tensor, shares: Shares, region: int) -> Tensor:
    if total is None:
        return part
    return torch.where(shares.mask(region, part.device), part, total)


class SpreadSite(NamedTuple):
    """A weight that was expanded along the example axis, so that each example has its own copy."""

    op: str
    rows: Rows
    shape: tuple[int, ...]
    targets: tuple[Shares, ...]

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        grad, found = grads[0], []
        grad = grad.float() if grad.element_size() < 4 else grad
        for shares in self.targets:
            total = None
            for region in shares.regions:
                weights = plan.weights(region, self.rows, grad.shape, shares, self.op)
                part = weighed(grad, weights).sum_to_size(self.shape)
                total = _placed(total, part, shares, region)
            found.append(total)
        return found


class PartSite(NamedTuple):
    """A parameter, as the start of the copy of a computation that teaches one region."""

    shares: Shares
    region: int

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        grad = grads[0].to_dense()
        return [selected(grad, self.shares.mask(self.region, grad.device))]


class TrapSite(NamedTuple):
    """The tensor that the model holds. Routed ops use stand-ins, so no gradient belongs here."""

    shares: Shares

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        if grads[0].ne(0).any():
            culprit = self.shares.unseen
            raise RoutingError(
                f"A gradient reached a tensor computed from parameter {self.shares.name!r} "
                + (
                    f"through {culprit}, which routing cannot see into. Write that step with "
                    "ordinary ops or gw.tap, or leave the parameter out of the regions; "
                    "gw.mark_examples helps only with activations."
                    if culprit
                    else "that never met the batch's examples. If it is a penalty, compute it "
                    f"under router.unrouted(). If its input holds examples, {MARK}."
                )
            )
        return [torch.zeros_like(grads[0])]


class Hole(NamedTuple):
    """Stands in an op's arguments for a saved tensor, or for zeros of a shape and dtype."""

    saved: int
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the precision of the autocast that is on for a device, if one is."""
    kind = device.type
    return (
        torch.get_autocast_dtype(kind)
        if kind != "meta" and torch.is_autocast_enabled(kind)
        else None
    )


class Conditions(NamedTuple):
    """What an op needs besides its arguments to give the same result again."""

    device: torch.device
    autocast: torch.dtype | None
    seeds: tuple[Tensor, ...]

    @staticmethod
    def now(device: torch.device, random: bool) -> "Conditions":
        """Record the present conditions, with the generators' states if the op draws from them."""
        kind = device.type
        seeds = [torch.get_rng_state()] if random else []
        if random and kind != "cpu":
            seeds.append(torch.get_device_module(kind).get_rng_state(device))
        return Conditions(device, autocast_dtype(device), tuple(seeds))

    def rewind(self) -> None:
        """Put the generators back to the recorded states."""
        if self.seeds:
            torch.set_rng_state(self.seeds[0])
        if self.seeds[1:]:
            torch.get_device_module(self.device.type).set_rng_state(self.seeds[1], self.device)

    def replayable(self) -> AbstractContextManager[Any]:
        """Keep cuDNN away from a random op: its dropout has a state of its own."""
        cudnn = self.seeds and self.device.type == "cuda"
        return torch.backends.cudnn.flags(enabled=False) if cudnn else nullcontext()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Run a block under these conditions, and leave the generators as they were."""
        with ExitStack() as stack:
            stack.callback(Conditions.now(self.device, bool(self.seeds)).rewind)
            self.rewind()
            enabled = self.autocast is not None
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled, False))
            stack.enter_context(self.replayable())
            yield


def functional(func: Callable[..., Any], in_place: bool, args: Any, kwargs: Any) -> Any:
    """Run an op; if it works in place, on a copy of its first argument."""
    if not in_place:
        return func(*args, **kwargs)
    copy = args[0].clone()
    func(copy, *args[1:], **kwargs)
    return copy


def _filled(value: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    if isinstance(value, Hole):
        if value.saved < 0:
            return torch.zeros((), dtype=value.dtype, device=device).expand(value.shape)
        return tensors[value.saved]
    if isinstance(value, dict):
        return {key: _filled(item, tensors, device) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_filled(item, tensors, device) for item in value)
    return value


class RerunSite(NamedTuple):
    """Any other op. It runs again for each region, with the excluded examples' inputs zeroed."""

    op: str
    func: Callable[..., Any]
    in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    conditions: Conditions
    inputs: tuple[tuple[int, Rows], ...]
    outputs: tuple[tuple[int, Rows], ...]
    targets: tuple[tuple[int, Shares], ...]

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        totals: list[Any] = [None] * len(self.targets)
        for region in sorted({r for _, shares in self.targets for r in shares.regions}):
            mine = [n for n, (_, shares) in enumerate(self.targets) if region in shares.regions]
            parts = self._region(plan, region, mine, [t.detach() for t in saved], grads)
            for n, part in zip(mine, parts, strict=True):
                totals[n] = _placed(totals[n], part.to_dense(), self.targets[n][1], region)
        return totals

    def _region(
        self, plan: Plan, region: int, mine: list[int], tensors: list[Tensor], grads: Sequence[Any]
    ) -> Sequence[Tensor]:
        shares = self.targets[mine[0]][1]
        for n, rows in self.inputs:
            keep = plan.teaching(region, rows, tensors[n].shape, shares, self.op)
            tensors[n] = selected(tensors[n], keep)
            if self.op in MATRIX and keep.shape[-2:].numel() == 1 and tensors[n].ndim > 2:
                eye = torch.eye(*tensors[n].shape[-2:]).to(tensors[n])
                tensors[n] = tensors[n] + selected(eye.expand_as(tensors[n]), ~keep)
        arriving = {
            n: weighed(grad, plan.weights(region, rows, grad.shape, shares, self.op))
            for (n, rows), grad in zip(self.outputs, grads, strict=True)
            if grad is not None
        }
        with recording(), self.conditions.again():
            leaves = [tensors[self.targets[n][0]].requires_grad_() for n in mine]
            args, kwargs = _filled((self.args, self.kwargs), tensors, self.conditions.device)
            results = tensors_in((functional(self.func, self.in_place, args, kwargs),), {})
            reached = [n for n in arriving if results[n].requires_grad]
            if not reached:
                return [torch.zeros_like(leaf) for leaf in leaves]
            return torch.autograd.grad(
                [results[n] for n in reached],
                leaves,
                [arriving[n] for n in reached],
                materialize_grads=True,
            )
