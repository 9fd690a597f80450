"""What a watcher has seen, and the ways to show it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from gradwire.core.arguments import bad_argument, check_instance, check_int, check_path
from gradwire.core.errors import GradwireError
from gradwire.core.extras import MissingExtraError, require
from gradwire.core.files import replacing
from gradwire.watching.figures import SERIES, ReportData
from gradwire.watching.render import json_format, page, terminal


def write_text(path: Path, text: str) -> None:
    """Write a file and its folders. If that fails, an earlier file stays whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """Every watched layer's gradient, and what is wrong with it. It prints as a table.

    Attributes:
        model: The name of the model's class.
        steps: The number of backward passes so far.
        step: The index, from 0, of the last watched one; `None` before the first.
        layers: Each layer's figures for that step, by name, in execution order.
        findings: What is wrong, most urgent first.
        notes: What to know when reading the figures, such as overflows that a scaler handled.
        history_steps: The steps that each layer's `history` holds.
        optimizer_steps: The number of optimizer steps so far; `None` in a file of format 1.
        total_grad_norm: The norm of the whole model's gradient from the last watched backward.
        total_grad_norm_history: The same at each of `history_steps`.
    """

    def show(self, file: IO[str] | None = None) -> None:
        """Print the table in colour with Rich, or as plain text if Rich is not installed."""
        if file is not None and not hasattr(file, "write"):
            raise bad_argument(file, "file=", "an open text file")
        try:
            terminal.show(self, file)
        except MissingExtraError:
            print(self, file=file)

    def scalars(self, prefix: str = "gradwire") -> dict[str, float]:
        """Return the last watched step as flat scalars, for any logger.

        The keys are `<prefix>/<figure>/<layer>` for the three norms and `update_ratio`, where a
        layer has them, `<prefix>/total_grad_norm`, and `<prefix>/findings` for their number.
        """
        start = f"{prefix}/" if check_instance(prefix, str, "prefix=") else ""
        found = {
            f"{start}{figure}/{name or self.model}": value
            for figure in SERIES
            for name, layer in self.layers.items()
            if (value := getattr(layer, figure)) is not None
        }
        if self.total_grad_norm is not None:
            found[f"{start}total_grad_norm"] = self.total_grad_norm
        return {**found, f"{start}findings": float(len(self.findings))}

    def to_tensorboard(self, writer: Any, step: int | None = None) -> None:
        """Write `scalars()` and the text of the findings to TensorBoard.

        Args:
            writer: A `torch.utils.tensorboard.SummaryWriter`, or a directory to write into.
            step: The global step to log at. By default, `self.step`.
        """
        step = (self.step or 0) if step is None else check_int(step, "step=")
        if isinstance(writer, str | os.PathLike):
            if (folder := check_path(writer, "writer")).is_file():
                raise bad_argument(str(folder), "writer", "a directory, not a file")
            tensorboard = require("torch.utils.tensorboard", "tensorboard")
            with tensorboard.SummaryWriter(str(folder)) as opened:
                return self.to_tensorboard(opened, step)
        if not hasattr(writer, "add_scalar") or isinstance(writer, type):
            raise bad_argument(writer, "writer", "a SummaryWriter or a directory")
        for tag, value in self.scalars().items():
            writer.add_scalar(tag, value, step)
        if self.findings:
            # Indented, so that TensorBoard does not read module names as Markdown.
            lines = "\n".join(map(str, self.findings)).splitlines()
            writer.add_text("gradwire/report", "\n".join(f"    {line}" for line in lines), step)

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as dicts, lists, strings and numbers."""
        return json_format.to_dict(self)

    def to_json(self) -> str:
        """Return `to_dict()` as strict JSON, with `"NaN"` and `"Infinity"` as strings."""
        return json_format.to_json(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a report that was saved as JSON."""
        return cls(**json_format.read(check_path(path, "The report's file")))

    def to_html(self) -> str:
        """Return a page with the findings, charts and table that needs no network."""
        return page.standalone(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to a `.html`, `.json` or `.txt` file, and return its path."""
        path = check_path(path, "The report's file")
        formats = {".html": self.to_html, ".json": self.to_json, ".txt": self.__str__}
        if (render := formats.get(path.suffix.lower())) is None:
            raise GradwireError(
                f"Cannot tell the format of {str(path)!r}. End its name in .html, .json or .txt."
            )
        write_text(path, render())
        return path

    def __repr__(self) -> str:
        return terminal.plain(self)

    def __rich__(self) -> Any:
        return terminal.styled(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)
