"""Tell of a watcher's findings in the log of a training run."""

import logging

from gradwire.watching import Report

_log = logging.getLogger("gradwire")


def announce(report: Report, told: set[tuple[str, str]]) -> None:
    """Log each finding that is not yet in `told` as a warning, and add it."""
    for finding in report.findings:
        if (finding.kind, finding.where) not in told:
            told.add((finding.kind, finding.where))
            _log.warning("gradwire: %s", finding)
