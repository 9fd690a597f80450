"""A report in a terminal. The findings come last, where a long table leaves them in view."""

import textwrap
from collections.abc import Iterator
from typing import IO, Any

from gradwire.core.extras import require
from gradwire.watching.figures import ReportData, label, printable
from gradwire.watching.render.table import BRIEF, heading, rows, totals, verdict

_WORDS = 2  # the leading columns that hold words, not figures
_WRAP = 88


def plain(report: ReportData) -> str:
    """Return the report as text, with the standard library alone."""
    if report.step is None and not report.findings:
        return heading(report)
    lines = [heading(report), totals(report), "", *_columns(report)]
    lines.append(verdict(report) + (":" if report.findings else "."))
    for finding in report.findings:
        lines.append(f"{printable(finding.kind)} at {label(finding.where)}")
        lines += _wrapped(finding.message, "  ")
    for note in report.notes:
        lines += _wrapped(f"Note: {note}", "")
    return "\n".join(lines)


def _columns(report: ReportData) -> Iterator[str]:
    if not report.layers:
        return
    marked = [(list(BRIEF), ""), *((row.brief(), row.kinds) for row in rows(report))]
    widths = [max(len(cells[i]) for cells, _ in marked) for i in range(len(BRIEF))]
    for cells, kinds in marked:
        padded = [
            cell.ljust(width) if i < _WORDS else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ]
        yield "  ".join(padded) + (f"  <- {kinds}" if kinds else "")
    yield ""


def _wrapped(text: str, indent: str) -> list[str]:
    wrapper = textwrap.TextWrapper(_WRAP, indent, indent, break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.wrap(printable(text))


def styled(report: ReportData) -> Any:
    """Return the report as a Rich renderable."""
    # Every string goes in as `Text`, or Rich would read a name such as `[red]` as markup.
    text = require("rich.text", "watch").Text
    if report.step is None:
        return text(plain(report))
    box = require("rich.box", "watch").SIMPLE_HEAD
    table = require("rich.table", "watch").Table(box=box, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(BRIEF):
        words = i < _WORDS
        table.add_column(
            title, justify="left" if words else "right", no_wrap=not words, overflow="fold"
        )
    for row in rows(report):
        cells = [text(cell) for cell in row.brief()]
        if row.kinds:
            cells[0].append(f" <- {row.kinds}")
        table.add_row(*cells, style="bold red" if row.kinds else "yellow" if row.affected else "")
    parts = [text(heading(report), "bold"), text(totals(report)), table]
    parts.append(text(verdict(report), "bold red" if report.findings else "bold green"))
    indent = require("rich.padding", "watch").Padding.indent
    for finding in report.findings:
        kind, where = printable(finding.kind), label(finding.where)
        parts.append(text.assemble((kind, "red"), " at ", (where, "bold")))
        parts.append(indent(text(printable(finding.message)), 2))
    parts += [text(f"Note: {printable(note)}", "dim") for note in report.notes]
    return require("rich.console", "watch").Group(*parts)


def show(report: ReportData, file: IO[str] | None) -> None:
    """Print the report with Rich."""
    console = require("rich.console", "watch").Console(file=file)
    if not console.is_terminal:  # a log file has no width limit, so keep names on one line
        console.width = max(console.width, *(90 + len(name) for name in ["", *report.layers]))
    console.print(styled(report))
