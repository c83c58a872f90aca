"""One of vLLM's import paths."""

from octavo.engine.description import Counter, Gauge, Metric

__all__ = ["Counter", "Gauge", "Metric"]
