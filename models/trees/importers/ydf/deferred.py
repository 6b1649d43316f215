"""Leaves a random forest to YDF until there are enough rows to repay reading its trees."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from scorebeam.errors import RequestError
from scorebeam.models.model import Model

# Reading takes as long for this many bytes of nodes as YDF takes for one row and one tree.
_BYTES_PER_DESCENT = 8
_START_UP_BYTES = 12_000_000
"""Starting the kernel takes as long as reading this many."""


def rows_to_repay(size: int, trees: int) -> int:
    return (size + _START_UP_BYTES) // (_BYTES_PER_DESCENT * max(trees, 1))


class DeferredKernel(Model):
    """Both models give the same bits, so it does not matter which of them scores a row."""

    def __init__(self, library: Model, on_kernel: Callable[[], Model], rows: int) -> None:
        self.features, self.output_schema = library.features, library.output_schema
        self._model, self._rows_left, self._lock = library, rows, threading.Lock()
        self._on_kernel: Callable[[], Model] | None = on_kernel
        self._facts = library.describe() | {
            "engine": "ydf, then scorebeam",
            "check": f"after {rows:,} rows, when the kernel takes over if it can and agrees",
        }

    def score(self, features: pa.RecordBatch) -> pa.RecordBatch:
        with self._lock:
            self._rows_left -= len(features)
            if self._rows_left < 0 and self._on_kernel:
                on_kernel, self._on_kernel = self._on_kernel, None
                with contextlib.suppress(RequestError):  # YDF goes on with what we cannot read.
                    self._model = on_kernel()
        return self._model.score(features)

    def describe(self) -> dict[str, Any]:
        return self._facts
