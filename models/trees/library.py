"""Scores through the model's own library: for contributions, and for what no forest can hold."""

import functools
import threading
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from scorebeam.models.errors import RequestError
from scorebeam.models.trees.forest import Array

Quantity = Literal["margins", "leaves", "contributions"]


class Library(ABC):
    """Has the methods of a `Scorer`. The library is imported only when one is called."""

    name: str

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @abstractmethod
    def load(self) -> Any:
        """The library's own model object."""

    @abstractmethod
    def predict(self, booster: Any, matrix: Array, quantity: Quantity) -> Any:
        """An array whose first axis is the rows."""

    def margins(self, batch: pa.RecordBatch) -> Array:
        return self._compute(batch, "margins")

    def leaves(self, batch: pa.RecordBatch) -> Array:
        return self._compute(batch, "leaves").astype(np.int32)

    def contributions(self, batch: pa.RecordBatch) -> Array:
        return self._compute(batch, "contributions")

    @functools.cached_property
    def _booster(self) -> Any:
        return self.load()

    def _compute(self, batch: pa.RecordBatch, quantity: Quantity) -> Array:
        matrix = np.stack([column.to_numpy(False) for column in batch.columns], 1, dtype=np.float64)
        with self._lock:  # The libraries use every core, and not all their calls are thread-safe.
            try:
                result = self.predict(self._booster, matrix, quantity)
            except Exception as error:
                if not type(error).__module__.startswith(self.name):
                    raise
                reason = str(error).partition("\n")[0]
                raise RequestError(f"{self.name} cannot give {quantity}: {reason}") from error
        return np.reshape(result, (batch.num_rows, -1))
