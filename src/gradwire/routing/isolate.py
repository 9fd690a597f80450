"""The commonest routes: a region for each thing that may have to be forgotten."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.core.arguments import bad_argument, brief, check_instance, check_number
from gradwire.core.distributed.pipelines import Model, stages_of
from gradwire.core.distributed.tensor_parallel import is_distributed
from gradwire.core.errors import RoutingError, suggest
from gradwire.core.handles import Handle
from gradwire.routing.across_ranks import check_same_draws
from gradwire.routing.batch import Batch
from gradwire.routing.labels import GENERAL, Labels, Routes
from gradwire.routing.router import route
from gradwire.routing.summary import Summary
from gradwire.selection import REST, Region, Where


class Split(Handle):
    """The handle that `isolate` and `isolate_each` return.

    Attributes:
        router: The router. Its regions are those of `regions`, and `"general"`.
        regions: The isolated regions by name. That of `isolate` is called `"forget"`.
        region: All that is isolated, to pass to `ablate`, `prune` or `cut`.
    """

    def __init__(
        self,
        model: Model,
        regions: Mapping[str, Region],
        others: float,
        generator: torch.Generator | None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.regions = dict(regions)
        every = list(regions.values())
        self.region: Region = every if every[1:] else every[0]
        self._others, self._generator = others, generator
        self._stages, self._ranks_agree = stages_of(model), False
        self.router = route(model, {**regions, GENERAL: REST}, **options)
        self._undo.callback(self.router.remove)

    def batch(self, *, forget: Any = None, retain: Any = None) -> Batch:
        """Return the context manager in which to run one batch's forward.

        Each label is bool: one value, one per example, or `per_token(...)`. What has neither
        label teaches everything.

        Args:
            forget: What teaches the region alone. For several regions, a dict of such labels by
                name. A region that it leaves out has no such example.
            retain: What teaches the rest, and computes with the regions silenced.
        """
        weights, silence = routes_of(self, forget, retain)
        return self.router.batch(weights, silence=silence)

    def _draw(self, examples: int | None, copies: int) -> dict[str, Tensor]:
        """Choose, for each region, the examples that compute with it whatever their labels."""
        if self._others in (0, 1):
            return dict.fromkeys(self.regions, torch.tensor(bool(self._others), device="cpu"))
        if not self._ranks_agree and is_distributed():
            check_same_draws(self.router.model, self._stages, self._generator)
            self._ranks_agree = True
        shape = () if examples is None else (examples // copies,)
        device = "cpu" if self._generator is None else self._generator.device
        numbers = torch.rand(len(self.regions), *shape, generator=self._generator, device=device)
        drawn = (numbers < self._others).cpu()
        return dict(zip(self.regions, drawn.tile(copies) if shape else drawn, strict=True))

    def summary(self) -> Summary:
        """Return the router's summary, of each isolated region and of `"general"`."""
        return self.router.summary()


def forget_by_region(split: Split, forget: Any) -> dict[str, Any]:
    """Return a `forget=` argument as a dict by region, if it fits the split."""
    names = list(split.regions)
    if not isinstance(forget, Mapping):
        if forget is not None and names[1:]:
            raise RoutingError(
                f"With several regions, forget= takes a dict by their names, {names}; got "
                f"{brief(forget)}."
            )
        forget = {names[0]: forget}
    for name in forget:
        if name not in names:
            raise RoutingError(
                f"forget= names {brief(name)}, which is not isolated.{suggest(str(name), names)} "
                f"The regions are {names}."
            )
    return {name: label for name, label in forget.items() if label is not None}


def routes_of(split: Split, forget: Any, retain: Any, copies: int = 1) -> Routes:
    """Turn labels into the arguments of `Router.batch`. Each call draws anew.

    With `copies`, the batch has all of its rows that many times over, as DPO's has with their two
    answers. A row's copies then compute with the same regions.
    """
    labels = Labels(forget_by_region(split, forget), retain, isinstance(forget, Mapping))
    return labels.routes(split._draw(labels.examples, copies))


def isolate(
    model: Model,
    region: Region,
    *,
    batch_dim: int = 0,
    allow_mixing: bool | Where = False,
    hold_idle: bool = False,
) -> Split:
    """Route so that `region` can later be removed, and a skill with it.

    This is selective gradient masking (Shilov et al. 2025). The options are those of `route`.
    """
    options: dict[str, Any] = {"allow_mixing": allow_mixing, "hold_idle": hold_idle}
    return isolate_each(model, {"forget": region}, others=0, batch_dim=batch_dim, **options)


def isolate_each(
    model: Model,
    regions: Mapping[str, Region],
    *,
    others: float = 0.5,
    generator: torch.Generator | None = None,
    batch_dim: int = 0,
    allow_mixing: bool | Where = False,
    hold_idle: bool = False,
) -> Split:
    """Route so that any of several regions can later be removed, each with its own skill.

    | an example labelled | computes with | teaches |
    |---|---|---|
    | `forget`, for some regions | those; each other with probability `others` | only those |
    | `retain` | each with probability `others` | the rest, and the regions it computed with |
    | neither | all | all |

    Args:
        model: As for `route`, and so are the last three options.
        regions: The removable regions by name, which may not overlap.
        others: The probability in the table. Between 0 and 1, the model learns to work with any
            subset of the regions. There is one draw for each example and region.
        generator: What to draw with, in place of PyTorch's default generator on the CPU.
    """
    if not isinstance(regions, Mapping) or not regions:
        expected = "a dict from names to regions"
        raise bad_argument(regions, "isolate_each's regions", expected, RoutingError)
    if GENERAL in regions:
        raise RoutingError(
            f"{GENERAL!r} is the name of what the isolated regions leave. Choose another."
        )
    if not 0 <= (others := check_number(others, "others", RoutingError)) <= 1:
        raise bad_argument(others, "others", "a probability, from 0 to 1", RoutingError)
    if generator is not None:
        check_instance(generator, torch.Generator, "generator", RoutingError)
    options: dict[str, Any] = {"allow_mixing": allow_mixing, "hold_idle": hold_idle}
    return Split(model, regions, others, generator, batch_dim=batch_dim, **options)
