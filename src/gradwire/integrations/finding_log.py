"""Write a watcher's findings to the logs of a training run, each once."""

import logging

from gradwire.watching import Report
from gradwire.watching.alerts import NewFindings

_log = logging.getLogger("gradwire")


def log_new_findings(report: Report, new: NewFindings) -> dict[str, str]:
    """Log each new finding as a warning. Return their texts, by the key for a trainer's logger."""
    texts = {}
    for finding in new.among(report.findings):
        _log.warning("gradwire: %s", finding)
        texts[f"gradwire/finding/{finding.kind}/{finding.where or report.model}"] = str(finding)
    return texts
