"""A report as HTML."""

import json
from pathlib import Path
from typing import Any

from gradwire.core.extras import require
from gradwire.watching.figures import ReportData, label
from gradwire.watching.render import charts, table


def fragment(report: ReportData) -> str:
    """Return the findings and the table, with no script, for a notebook's cell."""
    return _render("report.html", report, charts={})


def standalone(report: ReportData) -> str:
    """Return a page that holds Plotly itself, so that it opens offline."""
    library = require("plotly.offline", "watch").get_plotlyjs()
    drawn = {}
    if report.step is not None:
        drawn = {"flow": charts.norms_by_depth, "heat": charts.norms_over_time}
        if charts.has_trends(report):
            drawn["trends"] = charts.trends
    figures = {name: json.loads(draw(report).to_json()) for name, draw in drawn.items()}
    return _render("page.html", report, charts=figures, library=library)


def _render(template: str, report: ReportData, **values: Any) -> str:
    jinja = require("jinja2", "watch")
    environment = jinja.Environment(
        loader=jinja.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return str(
        environment.get_template(template).render(report=report, table=table, label=label, **values)
    )
