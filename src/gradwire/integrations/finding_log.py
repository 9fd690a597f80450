"""Write a watcher's findings to the log of a training run, each once."""

import logging

from gradwire.watching import Report

_log = logging.getLogger("gradwire")


def log_new_findings(report: Report, logged: set[tuple[str, str]]) -> None:
    """Log each finding that is not yet in `logged` as a warning, and add it."""
    for finding in report.findings:
        if (finding.kind, finding.where) not in logged:
            logged.add((finding.kind, finding.where))
            _log.warning("gradwire: %s", finding)
