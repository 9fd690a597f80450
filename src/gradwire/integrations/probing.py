"""A probe's batches over a training run, under any trainer: whose they are, and where they go."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradwire.core.arguments import bad_argument, brief
from gradwire.core.errors import GradwireError
from gradwire.engine.mark_examples import mark_examples
from gradwire.example_gradients import Probe, ProbeBatch, projection
from gradwire.integrations.documents import by_document, is_packed
from gradwire.integrations.score_table import Id, ScoreTable, pyarrow
from gradwire.routing.batch import follow_rows_of
from gradwire.torch_compat.deepspeed import has_masters

Folder = str | os.PathLike[str] | None

_Rows = tuple[list[int], list[Id], dict[str, Tensor]]
"""One batch's steps, ids and figures."""


def check_folder(path: Folder) -> Path | None:
    """Return the folder for the scores, so that it stays the same if the directory changes."""
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise bad_argument(path, "path", "the name of a folder")
    if "://" in str(path):
        raise bad_argument(path, "path", "a folder of the file system, not a URL")
    pyarrow()
    return Path(path).absolute()


def as_id(value: Any) -> Id:
    """Return one row's id as a plain integer or string."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, int | str) or isinstance(value, bool):
        raise GradwireError(f"A row's id is {brief(value)}. Give each an integer or a string.")
    return value


def by_example(batch: Mapping[str, Any], numbers: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the example of each token if lines are packed, and each example's number.

    `numbers` has one for each line of the batch, or for each token.
    """
    owners, numbers = None, numbers.cpu()
    if numbers.ndim == 2 and is_packed(batch):
        owners, found = by_document({**batch, "numbers": numbers}, ["numbers"])
        numbers = found["numbers"]
    if numbers.ndim == 2 and (numbers != numbers[:, :1]).any():
        raise GradwireError(
            "Tokens of several rows can attend to each other, so no row has a gradient of its own. "
            "Pack with position_ids that start again at each row, and no attention_mask."
        )
    return owners, numbers[:, 0] if numbers.ndim == 2 else numbers


class ProbeRun:
    """Opens a probe's batch for each of a trainer's, and stores the figures of each step."""

    def __init__(
        self, probe: Probe, model: nn.Module, folder: Path | None, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(probe, Probe):
            raise GradwireError(f"Expected what gw.per_example returned, got {brief(probe)}.")
        if not probe.active or probe.model not in model.modules():
            raise GradwireError(
                "The probe was removed, or is attached to another model than the trainer's. Call "
                "gw.per_example on the very model that is trained."
            )
        if options.get("groups") is not None:
            raise GradwireError("Under a trainer, each row is a group of its own. Drop groups=.")
        self._probe, self._model, self._folder = probe, model, folder
        self._tracked = probe._parts[0].attachment.model
        self._options = {name: value for name, value in options.items() if name != "groups"}
        self._dot_function = options["dot"] if callable(options.get("dot")) else None
        if self._dot_function is not None:
            self._options["dot"] = {}
        probe.batch(**self._options)  # a bad option should fail now, not at the first step
        self._table: ScoreTable | None = None
        self._rows: list[_Rows] = []
        self._step: int | None = None

    def begin(self, steps_done: int) -> None:
        """Start to train, or resume. All ranks must call this."""
        self._rows, self._step, self._table = [], None, None
        settings = {}
        if (size := self._options.get("project")) is not None:
            seed = int(self._options.get("seed", 0))
            settings["projection"] = {"k": int(size), "seed": seed, "version": projection.VERSION}

        def open_table(folder: Path) -> None:
            self._table = ScoreTable(folder, steps_done, settings)

        if self._folder is not None:
            _on_first_rank(open_table, self._folder)

    @contextmanager
    def batch(
        self, step: int, data: Any, count: int | None, packed: tuple[Tensor, Tensor] | None = None
    ) -> Iterator[ProbeBatch]:
        """Open the batch for `data`, which has `count` examples, in the optimizer step `step`.

        `packed` has the tensor of tokens and the example of each, if lines hold several.
        """
        if step != self._step and self._dot_function is not None:
            self._options["dot"] = _call_apart(self._dot_function, self._model)
        self._step = step
        groups = None if count is None else torch.arange(count, device="cpu")
        each: Any = self._probe.batch(**self._options, groups=groups)
        with each:
            if packed is not None:
                mark_examples(packed[0], 0, tokens=1, owners=packed[1])
            follow_rows_of(each, data if packed is None else None)
            yield each

    def record(self, each: ProbeBatch, ids: list[Id]) -> None:
        """Keep the figures of the latest batch, after its backward."""
        if self._folder is None or self._step is None or self._is_copy():
            return
        options, figures = self._options, {}
        if options.get("norms", True):
            figures["norm"] = each.norms
        if options.get("dot") is not None:
            figures["dot"] = each.dots
        if options.get("project") is not None:
            figures["projection"] = each.projections
        figures = {name: figure.detach().cpu() for name, figure in figures.items()}
        self._rows.append(([self._step] * len(ids), ids, figures))

    def _is_copy(self) -> bool:
        """Whether another rank has the same rows and figures, under tensor parallelism."""
        return any(any(mesh.get_coordinate()) for mesh in self._tracked.meshes)

    def is_about_mixing(self, error: Exception) -> bool:
        """Whether the probe has refused because examples were mixed."""
        return self._tracked.advice.mixing in str(error)

    def write(self) -> None:
        """Store what has been recorded. All ranks must call this.

        Only the first rank writes, so the ranks need not share a disk, and no checkpoint can get
        ahead of another rank's scores.
        """
        if self._folder is None:
            return
        by_rank: list[Any] = [self._rows]
        self._rows = []
        if _has_ranks():
            own, by_rank = by_rank[0], [None] * dist.get_world_size()
            dist.gather_object(own, by_rank if dist.get_rank() == 0 else None)
        _on_first_rank(self._append, by_rank)

    def _append(self, by_rank: list[list[_Rows]]) -> None:
        assert self._table is not None
        if batches := [rows for own in by_rank for rows in own]:
            steps, ids, figures = zip(*batches, strict=True)
            self._table.append(
                [step for some in steps for step in some],
                [one for some in ids for one in some],
                {name: torch.cat([some[name] for some in figures]) for name in figures[0]},
            )


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _on_first_rank(function: Callable[[Any], None], argument: Any) -> None:
    """Call a function on rank 0. Raise its refusal on all ranks, so that none is left waiting."""
    if not _has_ranks():
        return function(argument)
    refusal: list[GradwireError | None] = [None]
    if dist.get_rank() == 0:
        try:
            function(argument)
        except GradwireError as error:
            refusal[0] = error
    dist.broadcast_object_list(refusal)
    if refusal[0] is not None:
        raise refusal[0]


def _refuse_backward(parameter: Tensor) -> None:
    raise GradwireError(
        "The function in dot= has called backward(), whose gradient DeepSpeed would train on. Use "
        "torch.autograd.grad."
    )


def _call_apart(function: Callable[[], Any], model: nn.Module) -> Any:
    """Call the user's `dot`. If it runs a backward or calls `eval()`, training does not notice."""
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    modes = [(module, module.training) for module in model.modules()]
    sharded = [p for p, _ in grads if p.requires_grad and has_masters(p)]
    hooks = [
        parameter.register_post_accumulate_grad_hook(_refuse_backward) for parameter in sharded
    ]
    try:
        for parameter, _ in grads:
            parameter.grad = None
        with torch.enable_grad():
            found = function()
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, grad in grads:
            parameter.grad = grad
        for module, training in modes:
            module.training = training
    if found is None:
        raise GradwireError("The function in dot= returned None. Have it return the tensors.")
    return found
