"""Shards that work at the same time."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from scorebeam.models.boosting.shard import Shard

Work = Callable[..., Any]
"""A method of `Shard`."""

_LEAST_ROWS_PER_THREAD = 20_000
"""With fewer, adding up the threads' histograms costs more than the threads save."""


class Team(Protocol):
    rows: int

    def gather(self, work: Work, *arguments: Any) -> list[Any]:
        """Each shard's result."""

    def total(self, work: Work, *arguments: Any) -> Any:
        """The sum of the shards' arrays."""


class Threads:
    """A table in even shards, with a thread for each. The threads end with this object."""

    def __init__(self, table: pa.Table, threads: int) -> None:
        self.rows: int = table.num_rows
        count = max(min(threads, self.rows // _LEAST_ROWS_PER_THREAD), 1)
        bounds = [self.rows * index // count for index in range(count + 1)]
        self._shards = [Shard(table[start:stop]) for start, stop in itertools.pairwise(bounds)]
        self._pool = ThreadPoolExecutor(count)
        self.number_rows_from(0)

    def number_rows_from(self, first_row: int) -> int:
        """Gives the number of the row after the last."""
        for shard in self._shards:
            shard.first_row = first_row
            first_row += shard.rows
        return first_row

    def gather(self, work: Work, *arguments: Any) -> list[Any]:
        others = [self._pool.submit(work, shard, *arguments) for shard in self._shards[1:]]
        return [work(self._shards[0], *arguments), *(other.result() for other in others)]

    def total(self, work: Work, *arguments: Any) -> Any:
        return functools.reduce(lambda a, b: np.add(a, b, out=a), self.gather(work, *arguments))
