"""RMSE, MAE and R², defined as scikit-learn defines them."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from scorebeam.models.metrics.sketch import Floats


class Regression(NamedTuple):
    weight: float
    error: float
    absolute_error: float
    squared_error: float
    label_mean: float
    label_spread: float
    """The weighted sum of squares about the mean, which plain sums would lose to rounding."""

    @classmethod
    def of(cls, labels: Floats, scores: npt.NDArray[Any], weights: Floats) -> "Regression":
        """At least one row has weight."""
        errors = scores - labels
        # Measured from one of the labels, the mean of equal labels is exact.
        mean = labels[0] + np.average(labels - labels[0], weights=weights)
        terms = 1, errors, np.abs(errors), errors**2, (labels - mean) ** 2
        weight, error, absolute, squared, spread = (float(np.sum(weights * t)) for t in terms)
        return cls(weight, error, absolute, squared, float(mean), spread)

    def merge(self, other: "Regression") -> "Regression":
        weight, gap = self.weight + other.weight, other.label_mean - self.label_mean
        share = other.weight / weight
        return Regression(
            weight,
            self.error + other.error,
            self.absolute_error + other.absolute_error,
            self.squared_error + other.squared_error,
            self.label_mean + gap * share,
            self.label_spread + other.label_spread + gap * gap * self.weight * share,
        )

    def metrics(self) -> dict[str, float]:
        spread, squared = self.label_spread, self.squared_error
        return {
            "rmse": math.sqrt(squared / self.weight),
            "mae": self.absolute_error / self.weight,
            "r2": 1 - squared / spread if spread else float(not squared),
            "prediction_mean": self.label_mean + self.error / self.weight,
            "label_mean": self.label_mean,
        }
