"""Read the arguments of `router.batch` or `split.batch` from a collated batch."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradwire.core.arguments import bad_argument, brief, check_name, check_number
from gradwire.core.errors import RoutingError, suggest
from gradwire.routing import Batch, Router, Split, per_token
from gradwire.routing.isolate import forget_by_region, routes_of
from gradwire.routing.labels import Routes
from gradwire.torch_compat.deepspeed import has_masters

Source: TypeAlias = str | float | Callable[[Any], Any]
"""A column's name, one number for every example, or a function of the data."""

Sources: TypeAlias = Mapping[str, Source] | None

_LABELS = ("forget", "retain")
_OUR_KEYS = "gradwire "


def read(source: Source, data: Any) -> Any:
    """Return a source's value for a dataset row or a batch."""
    if not isinstance(source, str):
        return source(data) if callable(source) else source
    if not isinstance(data, Mapping):
        raise RoutingError(
            f"Cannot read column {source!r} of a {type(data).__name__}. Use dicts, or give a "
            "function in place of the name, such as lambda batch: batch[2]."
        )
    if source not in data:
        raise RoutingError(
            f"The training data has no column {source!r}.{suggest(source, map(str, data))} "
            "Add it to the dataset, or have the collator make it."
        )
    return data[source]


class RouteSources:
    """Where each weight, silence flag and label comes from.

    Attributes:
        sources: By `(argument, region)`. The region is `None` if the argument was not a dict.
    """

    def __init__(
        self, weights: Sources, silence: Sources, forget: Source | Sources, retain: Source | None
    ) -> None:
        given = {"weights": weights, "silence": silence, "forget": forget, "retain": retain}
        self.sources: dict[tuple[str, str | None], Source] = {}
        for argument, sources in given.items():
            if isinstance(sources, Mapping) and argument != "retain":
                for name, source in sources.items():
                    check_name(name, f"Each key of {argument}=", RoutingError)
                    self.sources[argument, name] = _checked(source, argument, name)
            elif sources is not None and argument in _LABELS:
                self.sources[argument, None] = _checked(sources, argument, None)
            elif sources is not None:
                raise RoutingError(
                    f"{argument}= takes a dict from region names to columns, got {brief(sources)}."
                )

    def check(self, routing: object, model: nn.Module | None = None) -> Router:
        """Return the router, if the routes fit it and it is attached to this model."""
        router = routing.router if isinstance(routing, Split) else routing
        if not isinstance(router, Router):
            raise RoutingError(
                f"Expected what gw.route or gw.isolate returned, got {brief(routing)}."
            )
        if not router.active or (model is not None and router.model not in model.modules()):
            raise RoutingError(
                "The router was removed, or is attached to another model than the trainer's. "
                "Call gw.route or gw.isolate on the very model that is trained."
            )
        labelled = {argument in _LABELS for argument, _ in self.sources}
        if labelled != {isinstance(routing, Split)}:
            raise RoutingError(
                "With gw.isolate, give forget=, retain= or both. With gw.route, give the regions' "
                "weights and optionally silence=."
            )
        if isinstance(routing, Split):
            forget_by_region(routing, _arguments(self.sources).get("forget"))
            return router
        for _, name in self.sources:
            if name not in router.regions:
                raise RoutingError(
                    f"The router has no region {name!r}.{suggest(str(name), router.regions)}"
                )
        if missing := [name for name in router.regions if ("weights", name) not in self.sources]:
            raise RoutingError(
                f"No weights for region {missing[0]!r}. Give it a column, or 1 to learn from "
                "everything."
            )
        return router

    def move_to_columns(self) -> dict[str, Source]:
        """Expect each value in the batch under a key of our own. Return the source of each key.

        The caller reads those sources from the dataset's rows, and puts the values there.
        """
        columns: dict[str, Source] = {}
        for (argument, name), source in self.sources.items():
            if isinstance(source, str) or callable(source):
                self.sources[argument, name] = key = _OUR_KEYS + _argument_name(argument, name)
                columns[key] = source
        return columns

    def routes(
        self, routing: Router | Split, data: Any, of: Tensor | None = None, copies: int = 1
    ) -> Routes:
        """Return a collated batch's weights and silence. 2-D values become `per_token(..., of)`.

        For `copies`, see `routes_of`.
        """
        values = {}
        for key, source in self.sources.items():
            value = read(source, data)
            if key[0] != "weights":
                value = _as_flags(value)
            values[key] = per_token(value, of=of) if getattr(value, "ndim", 0) == 2 else value
        found = _arguments(values)
        if isinstance(routing, Split):
            return routes_of(routing, found.get("forget"), found.get("retain"), copies)
        return found["weights"], found.get("silence", {})

    def batch(
        self, routing: Router | Split, data: Any, of: Tensor | None = None, copies: int = 1
    ) -> Batch:
        """Return the `with` block for the `routes` of a collated batch."""
        weights, silence = self.routes(routing, data, of, copies)
        router = routing.router if isinstance(routing, Split) else routing
        return router.batch(weights, silence=silence)


def _arguments(values: Mapping[tuple[str, str | None], Any]) -> dict[str, Any]:
    """Nest values as the user's arguments were."""
    found: dict[str, Any] = {}
    for (argument, name), value in values.items():
        found[argument] = value if name is None else found.get(argument, {}) | {name: value}
    return found


def _argument_name(argument: str, region: str | None) -> str:
    return f"{argument}=" if region is None else f"{argument}[{region!r}]"


def label_of(key: str, source: Source) -> str:
    """Return what messages call a source that `move_to_columns` has put under `key`."""
    return source if isinstance(source, str) else key.removeprefix(_OUR_KEYS)


def _checked(source: Any, argument: str, name: str | None) -> Source:
    """Return a source, with one number for every example as a plain `float` or `bool`."""
    what = _argument_name(argument, name)
    if isinstance(source, str):
        return check_name(source, f"The column for {what}", RoutingError)
    if callable(source) and not isinstance(source, nn.Module | type):
        function: Callable[[Any], Any] = source
        return function
    if not isinstance(source, Real):
        raise RoutingError(
            f"{what} needs a column's name, a number or a function, got {brief(source)}. A column "
            "with a value for each token needs no gw.per_token."
        )
    if source in (0, 1):
        return bool(source)
    if argument != "weights":
        raise bad_argument(source, what, "a column's name, a function, 0 or 1", RoutingError)
    return check_number(source, what, RoutingError)


def _as_flags(value: Any) -> Any:
    """Datasets often keep flags as 0 and 1. Anything else is left for the router to refuse."""
    try:
        flags = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        return value
    return (
        flags.bool() if flags.dtype == torch.bool or ((flags == 0) | (flags == 1)).all() else value
    )


def summary_scalars(router: Router, scaler: torch.amp.GradScaler | None) -> dict[str, float]:
    """Return the router's summary for a logger. Call it before the scaler unscales `.grad`."""
    scale = 1.0 if scaler is None else scaler.get_scale()
    scalars = router.summary().scalars().items()
    if any(map(has_masters, router.model.parameters())):  # DeepSpeed leaves no `.grad` to measure
        return {key: value for key, value in scalars if not key.endswith("/grad_norm")}
    return {key: value / scale if key.endswith("/grad_norm") else value for key, value in scalars}


def unsupported_parallelism(stack: str) -> RoutingError:
    """Return the error for a kind of parallelism that hides the model's parameters or calls."""
    return RoutingError(
        f"Routing cannot be exact under {stack}, which runs copies of the parameters. Use DDP "
        "(one process a device, as torchrun starts), FSDP2 or DeepSpeed."
    )
