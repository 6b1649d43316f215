"""Some of the rows, and what one thread does with them. Only summaries ever leave a shard."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.jit import compiled
from scorebeam.models.boosting import sampling
from scorebeam.models.boosting.binning import Bins
from scorebeam.models.boosting.config import LearnerConfig
from scorebeam.models.boosting.histogram import build_histograms
from scorebeam.models.boosting.loss import Loss
from scorebeam.models.boosting.partition import RowsByNode
from scorebeam.models.boosting.pool import even_slices
from scorebeam.models.boosting.tree import GrownTree
from scorebeam.models.trees.forest import Array

_BLOCK_ROWS = 2**17


class Task(NamedTuple):
    """What to learn from a table's columns."""

    features: Sequence[str]
    label: str
    weight: str | None
    vocabularies: Mapping[str, pa.Array]
    """The sorted values of each categorical feature, and of the label if it holds classes."""
    loss: Loss


class Shard:
    """NumPy works on blocks of the rows, since its temporary arrays would outweigh the bins."""

    def __init__(self, table: pa.Table) -> None:
        self._columns = dict(zip(table.schema.names, table.columns, strict=True))
        self.rows: int = table.num_rows
        self.first_row = 0
        """Among the rows of all shards."""
        self._blocks = even_slices(self.rows, self.rows // _BLOCK_ROWS)

    def distinct(self, column: str, most: int) -> pa.Array:
        values = pa.array([], self._columns[column].type)
        for block in self._blocks:
            if len(values) < most:
                more = pa.chunked_array([values, *self._columns[column][block].chunks])
                values = pc.unique(more).drop_null()
        return values.take(np.arange(min(len(values), most)))  # A slice would travel whole.

    def sample(self, columns: Sequence[str], share: float, seed: int) -> list[Array]:
        """Each column's sorted values in a share of the rows."""
        draws = (sampling.bin_priorities(seed, *self._place_of(block)) for block in self._blocks)
        rows = np.flatnonzero(np.concatenate([some < share for some in draws]))
        return [np.sort(self._numbers(self._columns[name])[rows]) for name in columns]

    def prepare(self, task: Task, bins: Bins) -> Array:
        """Trades the columns for bins. Gives the total weight, then each weighted target's."""
        self._loss, self._starts = task.loss, bins.starts
        self._targets = task.loss.targets(self._give_up(task.label, task))
        self._weights = self._give_up(task.weight, task) if task.weight else None
        self._binned = bins.apply((self._give_up(name, task) for name in task.features), self.rows)
        self._partition = RowsByNode(self._binned.by_feature)
        return self._totals(lambda block: self._targets[:, block])

    def start(self, base_margin: Array) -> None:
        self._margins = np.repeat(base_margin[:, None], self.rows, axis=1)
        self._gradients = np.empty((*self._margins.shape, 2), np.float32)

    def differentiate(self, config: LearnerConfig, attempt: int) -> Array:
        """Gives each output's sum of squared gradients and its sum of hessians."""
        for block in self._blocks:
            weights = None if self._weights is None else self._weights[block]
            if config.row_fraction < 1:
                chosen = sampling.chosen_rows(config, attempt, *self._place_of(block))
                weights = chosen if weights is None else chosen * weights
            with np.errstate(over="ignore", invalid="ignore"):  # `find_splits` reports these.
                halves = self._loss.derivatives(self._margins[:, block], self._targets[:, block])
                for half, values in enumerate(halves):
                    self._gradients[:, block, half] = (
                        values if weights is None else values * weights
                    )
        return np.array([_moments(own) for own in self._gradients])

    def histograms(self, output: int, nodes: Array) -> Array:
        order, ranges = self._partition.order, self._partition.ranges[nodes]
        gradients = self._gradients[output : output + 1]
        return build_histograms(self._binned.by_row, self._starts, gradients, order, ranges)

    def descend(self, tree: GrownTree) -> Array:
        """Moves the rows down to the tree's leaves, and counts the rows of every node."""
        self._partition.follow(tree)
        return np.diff(self._partition.ranges)[:, 0]

    def add_tree(self, tree: GrownTree, output: int, config: LearnerConfig) -> None:
        self._partition.add_leaves(tree, tree.values(config)[:, 0], self._margins[output])
        self._partition.restart()

    def loss(self) -> Array:
        """The total weight and the total loss."""
        margins, targets = self._margins, self._targets
        return self._totals(lambda b: self._loss.of_rows(margins[:, b], targets[:, b])[None])

    def _totals(self, values_of: Callable[[slice], Array]) -> Array:
        """The total weight, then the weighted sum of each row of the values."""
        sums = []
        for block in self._blocks:
            values = values_of(block)
            weights = np.ones(values.shape[1]) if self._weights is None else self._weights[block]
            weights = weights.astype(np.float64)
            sums.append([weights.sum(), *(values * weights).sum(axis=1)])
        totals: Array = np.sum(sums, axis=0)
        return totals

    def _place_of(self, block: slice) -> tuple[int, int]:
        return self.first_row + block.start, block.stop - block.start

    def _give_up(self, name: str, task: Task) -> Array:
        numbers = self._numbers(self._columns.pop(name), task.vocabularies.get(name))
        if len(self._blocks) > 1:
            pa.default_memory_pool().release_unused()  # NumPy cannot use what Arrow keeps.
        return numbers

    def _numbers(self, column: pa.ChunkedArray, vocabulary: pa.Array | None = None) -> Array:
        numbers = np.empty(self.rows, np.float32)
        for block in self._blocks:
            some = column[block] if vocabulary is None else pc.index_in(column[block], vocabulary)
            numbers[block] = some.to_numpy()
        return numbers


@compiled
def _moments(gradients: Array) -> tuple[float, float]:
    squares = hessians = 0.0
    for row in range(len(gradients)):
        squares += np.float64(gradients[row, 0]) ** 2
        hessians += gradients[row, 1]
    return squares, hessians
