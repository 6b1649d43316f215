"""The losses, by XGBoost's names. Margins and targets have the shape [outputs, rows]."""

from abc import ABC, abstractmethod

import numpy as np

from scorebeam.models.trees import heads
from scorebeam.models.trees.forest import Array

_LEAST_SHARE = 1e-6
"""Keeps the margin of a class without weight finite."""


class Loss(ABC):
    """Its gradient is the prediction less the target, as for every canonical link."""

    objective: str
    metric: str
    outputs = 1

    def targets(self, labels: Array) -> Array:
        """From numbers, or from the classes' positions."""
        return labels[None]

    def base_score(self, mean_target: Array) -> Array:
        """The best constant, in the form in which XGBoost saves it."""
        return mean_target

    def base_margin(self, base_score: Array) -> Array:
        return base_score

    def summarize(self, mean_loss: float) -> float:
        return mean_loss

    @abstractmethod
    def derivatives(self, margins: Array, targets: Array) -> tuple[Array, Array | float]: ...

    @abstractmethod
    def of_rows(self, margins: Array, targets: Array) -> Array: ...


class SquaredError(Loss):
    objective, metric = "reg:squarederror", "rmse"

    def summarize(self, mean_loss: float) -> float:
        return float(np.sqrt(mean_loss))

    def derivatives(self, margins: Array, targets: Array) -> tuple[Array, float]:
        return margins - targets, 1.0

    def of_rows(self, margins: Array, targets: Array) -> Array:
        losses: Array = np.square(margins[0] - targets[0], dtype=np.float64)
        return losses


class Logistic(Loss):
    objective, metric = "binary:logistic", "log_loss"

    def base_score(self, mean_target: Array) -> Array:
        return mean_target.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)

    def base_margin(self, base_score: Array) -> Array:
        margin: Array = -np.log(1 / base_score - 1)
        return margin

    def derivatives(self, margins: Array, targets: Array) -> tuple[Array, Array]:
        probabilities = heads.sigmoid(margins)
        return probabilities - targets, probabilities * (1 - probabilities)

    def of_rows(self, margins: Array, targets: Array) -> Array:
        wrongness = margins[0] * (1 - 2 * targets[0])
        losses: Array = np.log1p(np.exp(-np.abs(wrongness))) + wrongness.clip(0)
        return losses


class Softmax(Loss):
    objective, metric = "multi:softprob", "log_loss"

    def __init__(self, classes: int) -> None:
        self.outputs = classes

    def targets(self, labels: Array) -> Array:
        targets: Array = labels == np.arange(self.outputs)[:, None]
        return targets

    def base_score(self, mean_target: Array) -> Array:
        margins: Array = np.log(mean_target.clip(_LEAST_SHARE))
        return margins

    def derivatives(self, margins: Array, targets: Array) -> tuple[Array, Array]:
        probabilities = heads.softmax(margins.T).T
        # Twice the diagonal bounds the whole hessian, so all classes can step at once.
        return probabilities - targets, 2 * probabilities * (1 - probabilities)

    def of_rows(self, margins: Array, targets: Array) -> Array:
        shifted = margins - margins.max(axis=0)
        losses: Array = np.log(np.exp(shifted).sum(axis=0)) - (shifted * targets).sum(axis=0)
        return losses
