"""One of vLLM's import paths."""

from octavo.runtime.description import Counter, Gauge, Metric

__all__ = ["Counter", "Gauge", "Metric"]
