"""What one batch teaches and silences, looked up for the rows of any tensor."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import after_backward
from gradwire.routing.follow.rows import Rows
from gradwire.routing.follow.tracks import EXAMPLES, Shape, Track, on_host, to_grid, together
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.tickets import Ticketed
from gradwire.routing.weights import Given

MARK = "state the example axis with gw.mark_examples(tensor, dim)"
REVISED = (
    "was given new weights between two forwards, but a batch has one set for all of its forwards. "
    "Use one router.batch(...) for each."
)


class Plan(Ticketed):
    """The graph of a routed forward keeps its plan, so backward may come at any later time."""

    def __init__(self, names: list[str], on_backward: Callable[["Plan"], None]) -> None:
        super().__init__()
        self.names = names
        self.taught: dict[int, Given] = {}
        self.silent: dict[int, Given] = {}
        self.sizes: tuple[tuple[int, int, int], ...] = ()
        """`(examples, sequence, tokens)` of each input that was given axes."""
        self.relied: tuple[str, ...] = ()
        self.confirmed: tuple[str, ...] = ()
        self.further = EXAMPLES
        """The last number given to the tokens of a further input, such as position ids."""
        self.assumed: tuple[tuple[int, str], ...] = ()
        self.aligned: tuple[int, ...] = ()
        self.escaped: list[list[str]] = []
        self.doubts: list[tuple[Tensor, str]] = []
        self.counted: dict[int, int] = {}
        self.calls = 0
        self.revised = ""  # a region whose weights were replaced after a call
        self.recorded = self.traced = False
        self.ready = False
        self.cache: dict[Any, Any] = {}
        self._on_backward = on_backward
        self._checked: tuple[Any, ...] = (None,)  # these are replaced, never edited

    def measure(self, examples: int, seq: int, tokens: int) -> None:
        """Note an input's lengths, which the weights must match."""
        if not any(b == examples and s == seq and t == tokens for b, s, t in self.sizes):
            self.sizes += ((examples, seq, tokens),)

    def size(self) -> int | None:
        """Return the number of examples, if anything has shown it."""
        if self.sizes:
            return self.sizes[0][0]
        given = (*self.taught.values(), *self.silent.values())
        return next((len(g.values) for g in given if g.values.ndim), None)

    def check_sizes(self) -> None:
        """Refuse weights whose shape does not fit the inputs, or each other."""
        if all(map(operator.is_, self._checked, (self.taught, self.silent, self.sizes))):
            return
        size = self.size()
        for region, (values, seq) in (*self.taught.items(), *self.silent.items()):
            lengths = [(b, t) for b, s, t in self.sizes if s == seq or values.ndim == 1]
            for examples, tokens in lengths or [(size or 0, -1)] if values.ndim else ():
                wanted = (examples, tokens if tokens >= 0 else values.shape[-1])
                if values.shape != wanted[: values.ndim]:
                    detail = f" of {tokens} tokens" if values.ndim == 2 and tokens >= 0 else ""
                    raise RoutingError(
                        f"Region {self.names[region]!r} was given shape {tuple(values.shape)}, but "
                        f"the batch has {examples} examples{detail}. Give one value for each, "
                        "repeated if beam search repeats them. If "
                        "examples lie along another axis of the first input, set batch_dim."
                    )
        self._checked = self.taught, self.silent, self.sizes

    def check_complete(self) -> None:
        """Refuse a batch that leaves a region without weights."""
        if len(self.taught) < len(self.names):
            missing = [name for n, name in enumerate(self.names) if n not in self.taught]
            raise RoutingError(
                f"No weights for region {', '.join(map(repr, missing))}. Give every region its "
                "weights in router.batch(...) or batch.assign(...): 1 to learn from everything, "
                "0 to learn nothing."
            )

    def check_confirmed(self) -> None:
        """Refuse a batch that relies on an input's example axis, if that is still a guess."""
        if open_ := [name for name in self.relied if name not in self.confirmed]:
            raise RoutingError(
                f"Routed parameters read the input {open_[0]}, which never meets the first input "
                f"example by example inside the batch. Before the forward, {MARK} "
                "(dim=None if it holds no examples)."
            )

    def begin_backward(self) -> None:
        """Check, once, what could not be checked in the forward."""
        self.check_complete()
        self.check_sizes()
        self.check_aligned()
        self.check_confirmed()
        if self.doubts:
            after_backward(self._settle)
        self.ready = True
        self._on_backward(self)

    def _settle(self) -> None:
        doubts, self.doubts = self.doubts, []
        device = next((flag.device for flag, _ in doubts if not flag.is_cpu), "cpu")
        flags = torch.stack([flag.to(device) for flag, _ in doubts]).tolist() if doubts else []
        for failed, (_, message) in zip(flags, doubts, strict=True):
            if failed:
                raise RoutingError(f"{message} The gradients of this backward are not valid.")

    def _owners(self, track: Track, shape: Shape, message: str) -> Tensor:
        grid = to_grid(track, shape)
        if track.ids is None:
            return grid
        if 0 not in tuple(shape) and not torch.compiler.is_dynamo_compiling():
            if on_host(grid):
                if int(grid.min()) < 0:
                    raise RoutingError(message)
            else:
                if self.ready and not self.doubts:
                    after_backward(self._settle)
                self.doubts.append(((grid < 0).any(), message))
        return grid.clamp(min=0)

    def spread(self, given: Given, rows: Rows, shape: Shape, shares: Shares, op: str) -> Tensor:
        """Return weights or flags so that they broadcast to a tensor of this tag and shape."""
        if given.values.ndim == 0:
            return given.values
        tracks = (rows.example, *rows.tokens)
        if torch.compiler.is_dynamo_compiling() or any(
            t is None or t.ids is not None for t in tracks
        ):
            return self._spread(given, rows, shape, shares, op)
        lengths = [shape[d] for track in tracks if track for d in track.dims]
        key = (id(given), tracks, len(shape), 0 in shape, *lengths)
        if key not in self.cache:
            self.cache[key] = self._spread(given, rows, shape, shares, op), given  # keeps the id
        found: Tensor = self.cache[key][0]
        return found

    def _spread(self, given: Given, rows: Rows, shape: Shape, shares: Shares, op: str) -> Tensor:
        values = given.values
        who = "" if torch.compiler.is_dynamo_compiling() else f"Parameter {shares.name!r}, in {op},"
        if rows.example is None:
            raise RoutingError(
                f"{who} cannot tell the examples apart: {rows.fault}. If a tensor has them in "
                f"order, {MARK}. If this is a penalty, compute it under router.unrouted()."
            )
        _, dims, inner, size, ids = rows.example
        if (
            values.ndim == len(dims) == inner == 1
            and ids is None
            and shape[dims[0]] == size == len(values)
        ):
            return values.view([size if d in dims else 1 for d in range(len(shape))])
        message = f"{who} reads rows that belong to no one example. If they do, {MARK}."
        index = [self._owners(rows.example, shape, message)]
        if values.ndim == 2:
            message = (
                f"{who} does not act on the weighted tokens one position at a time: it reads "
                "another sequence, added or pooled positions, pairs of tokens, or a fused "
                "recurrence. Give its region weights per example, or name the sequence with "
                "gw.per_token(w, of=tensor) before the forward."
            )
            track = self._positions(given.seq, rows, message)
            index = list(together(index[0], self._owners(track, shape, message)))
        if 0 in tuple(shape):
            return values.new_zeros(())
        return together(values, index[0])[0][tuple(index)]

    def _positions(self, seq: int, rows: Rows, refusal: str) -> Track:
        """Return a sequence's track, or that of an input that may yet prove to line up with it."""
        tracks = [track for track in rows.tokens if track.seq == seq]
        if len(tracks) == 1:
            return tracks[0]
        first = rows.tokens[0] if rows.tokens and seq == 0 else None
        if first is None or not all(t.seq < EXAMPLES and t.same(first) for t in rows.tokens):
            raise RoutingError(refusal)
        self.assumed += ((first.seq, refusal),)
        if self.ready:
            self.check_aligned()
        return first

    def check_aligned(self) -> None:
        """Refuse token weights that were applied to an input with tokens of its own."""
        for seq, refusal in self.assumed:
            if seq not in self.aligned:
                raise RoutingError(refusal)

    def weights(self, region: int, rows: Rows, shape: Shape, shares: Shares, op: str) -> Tensor:
        """Return what each entry of a tensor teaches a region; silenced ones teach nothing."""
        if region == FREE:
            return torch.ones((), dtype=torch.bool, device="cpu")
        weights = self.spread(self.taught[region], rows, shape, shares, op)
        if region in self.silent:
            silent = self.spread(self.silent[region], rows, shape, shares, op)
            weights, silent = together(weights, silent)
            weights = weights.masked_fill(silent, 0)
        return weights

    def teaching(self, region: int, rows: Rows, shape: Shape, shares: Shares, op: str) -> Tensor:
        """Return which entries of an op's input may teach a region: by token, if it has them."""
        if region == FREE or rows.tokens:
            return self.weights(region, rows, shape, shares, op) != 0
        learning = Given(self._learning(region), 0)
        return (
            self._spread(learning, rows, shape, shares, op)
            if learning.values.ndim
            else learning.values
        )

    def check(self, rows: Rows, shape: Shape, shares: Shares, op: str) -> None:
        """Raise now what `weights` would raise in the backward."""
        plain = rows.example is not None and rows.example.ids is None
        for region in shares.regions:
            given = self.taught.get(region)
            if given is not None and given.values.ndim > plain:
                self.spread(given, rows, shape, shares, op)

    def _learning(self, region: int) -> Tensor:
        teaches = self.taught[region].values != 0
        if region in self.silent:
            silent = self.silent[region].values
            if (
                teaches.ndim == silent.ndim == 2
                and self.silent[region].seq != self.taught[region].seq
            ):
                silent = silent.all(1)
            teaches, silent = (t.reshape(-1, 1) if t.ndim < 2 else t for t in (teaches, silent))
            teaches = teaches & ~silent
        teaches = teaches.any(1) if teaches.ndim == 2 else teaches
        return teaches.reshape(()) if teaches.numel() == 1 else teaches

    def learners(self, region: int) -> int:
        """Count the examples that teach a region."""
        teaches = self.taught[region].values
        if teaches.ndim == 2 or region in self.silent:
            teaches = self._learning(region)
        return int(teaches.count_nonzero()) * (1 if teaches.ndim else self.size() or 0)

    def patterns(self, regions: tuple[int, ...]) -> list[tuple[int, ...]]:
        """List the sets of these regions that some row may have silenced, the empty one first."""
        given = [self.silent[region] for region in regions]
        few = len(regions) <= 2 or torch.compiler.is_dynamo_compiling()
        if few or len({g.seq for g in given if g.values.ndim == 2}) > 1:
            choices = [list(c) for c in itertools.product((False, True), repeat=len(regions))]
        else:
            flags = [g.values if g.values.ndim == 2 else g.values.reshape(-1, 1) for g in given]
            table = torch.stack(torch.broadcast_tensors(*flags), -1).flatten(0, 1)
            choices = torch.cat([table.new_zeros(1, len(regions)), table]).unique(dim=0).tolist()
        return [tuple(r for r, on in zip(regions, c, strict=True) if on) for c in choices]
