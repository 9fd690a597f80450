"""See every layer's gradient in one call, and what is wrong with it."""

from gradwire.watching.figures import Finding, GradientStats, LayerReport
from gradwire.watching.report import Report
from gradwire.watching.watcher import Watcher, watch

__all__ = ["Finding", "GradientStats", "LayerReport", "Report", "Watcher", "watch"]
