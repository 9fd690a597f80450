"""Recompute an activation checkpoint under the batch of its own forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradwire.core.open_batches import OPEN
from gradwire.routing.follow.rows import Rows
from gradwire.routing.scope import Scope


class _Segment:
    def __init__(self, args: tuple[Any, ...], reentrant: bool) -> None:
        self.reentrant = reentrant
        self.scopes: list[tuple[Scope, bool, list[Any]]] = []
        for scope in OPEN.batches:
            if not scope.paused:
                scope.checkpointed = True
                tags = [
                    getattr(a, scope.key, None) if isinstance(a, Tensor) else None for a in args
                ]
                # Weights cross a reentrant checkpoint as `crossing` arranges, or meet a trap.
                tags = [t if isinstance(t, Rows) or not t or not reentrant else None for t in tags]
                self.scopes.append((scope, scope.inside, tags))

    @contextmanager
    def first_run(self) -> Iterator[None]:
        before = [scope.recomputable for scope, _, _ in self.scopes]
        for scope, _, _ in self.scopes:
            scope.recomputable |= self.reentrant
        try:
            yield
        finally:
            for (scope, _, _), value in zip(self.scopes, before, strict=True):
                scope.recomputable = value

    @contextmanager
    def rerun(self, args: tuple[Any, ...]) -> Iterator[None]:
        outer, OPEN.batches = OPEN.batches, ()
        twins: list[Scope] = []
        try:
            for scope, inside, tags in self.scopes:
                twin = scope.twin()
                twin.inside = inside
                twin.open(scope)
                twins.append(twin)
                for arg, tag in zip(args, tags, strict=True):
                    if tag is not None:
                        twin.tag(arg, tag)
            yield
        finally:
            for twin in reversed(twins):
                twin.close()
            OPEN.batches = outer


def carrier(args: tuple[Any, ...], reentrant: bool) -> _Segment | None:
    """Bind a checkpoint that is starting to the batches that are open."""
    recomputed = reentrant or torch.is_grad_enabled()
    return _Segment(args, reentrant) if OPEN.batches and recomputed else None
