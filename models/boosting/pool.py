"""Threads for kernels that release the GIL."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_LEAST_ITEMS_PER_THREAD = 50_000
"""Of a histogram. Fewer take less time than waking a thread does."""


class Pool:
    """The caller counts as one of its threads. The others end with this object."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._executor = ThreadPoolExecutor(threads)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        others = [self._executor.submit(function, item) for item in items[1:]]
        return [function(items[0]), *(other.result() for other in others)]

    def over_nodes(self, function: Callable[[slice], Any], histograms: Any) -> None:
        """Calls the function on slices that cover the histograms' nodes."""
        count = min(self.threads, len(histograms), histograms.size // _LEAST_ITEMS_PER_THREAD)
        self.map(function, even_slices(len(histograms), count))


def even_slices(length: int, count: int) -> list[slice]:
    """At least one."""
    bounds = [0, *(length * index // count for index in range(1, count)), length]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


ALONE = Pool(1)
