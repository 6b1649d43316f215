"""Measures of a model's quality, as totals that merge in any order and in bounded memory."""

from scorebeam.models.metrics.totals import Metric

__all__ = ["Metric"]
