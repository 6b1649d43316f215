"""Some of the rows, and what one thread does with them. Only summaries ever leave a shard."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.boosting import sampling
from scorebeam.models.boosting.binning import Bins
from scorebeam.models.boosting.config import LearnerConfig
from scorebeam.models.boosting.histogram import build_histograms
from scorebeam.models.boosting.loss import Loss
from scorebeam.models.boosting.partition import Partition
from scorebeam.models.boosting.tree import Tree
from scorebeam.models.trees.forest import Array


class Task(NamedTuple):
    """What to learn from a table's columns."""

    features: Sequence[str]
    label: str
    weight: str | None
    vocabularies: Mapping[str, pa.Array]
    """The sorted values of each categorical feature, and of the label if it holds classes."""
    loss: Loss


class Shard:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.rows: int = table.num_rows
        self.first_row = 0
        """Among the rows of all shards."""

    def distinct(self, column: str, most: int) -> pa.Array:
        values = pc.unique(self._table[column]).drop_null()
        return values.take(np.arange(min(len(values), most)))  # A slice would travel whole.

    def sample(self, columns: Sequence[str], share: float, seed: int) -> list[Array]:
        """Each column's sorted values in a share of the rows."""
        rows = np.flatnonzero(sampling.bin_priorities(seed, self.first_row, self.rows) < share)
        return [np.sort(self._table[name].to_numpy()[rows]) for name in columns]

    def prepare(self, task: Task, bins: Bins) -> Array:
        """Trades the table for its bins. Gives the total weight, then each weighted target's."""
        self._loss, self._starts = task.loss, bins.starts
        self._binned = bins.apply((self._numbers(name, task) for name in task.features), self.rows)
        self._partition = Partition(self._binned.by_feature)
        self._targets = task.loss.targets(self._numbers(task.label, task).astype(np.float32))
        self._weights = self._numbers(task.weight, task) if task.weight else None
        del self._table
        return np.array([self._total(values) for values in [np.ones(self.rows), *self._targets]])

    def start(self, base_margin: Array) -> None:
        self._margins = np.repeat(base_margin[:, None], self.rows, axis=1)
        self._gradients = np.empty((*self._margins.shape, 2), np.float32)

    def differentiate(self, config: LearnerConfig, attempt: int) -> None:
        weights = self._weights
        if config.row_fraction < 1:
            chosen = sampling.chosen_rows(config, attempt, self.first_row, self.rows)
            weights = chosen if weights is None else chosen * weights
        with np.errstate(over="ignore", invalid="ignore"):  # `find_splits` reports what matters.
            for half, values in enumerate(self._loss.derivatives(self._margins, self._targets)):
                self._gradients[..., half] = values if weights is None else values * weights

    def histograms(self, output: int, nodes: Array) -> Array:
        order, ranges = self._partition.order, self._partition.ranges[nodes]
        gradients = self._gradients[output : output + 1]
        return build_histograms(self._binned.by_row, self._starts, gradients, order, ranges)

    def descend(self, tree: Tree) -> Array:
        """Moves the rows down to the tree's leaves, and counts the rows of every node."""
        self._partition.follow(tree)
        return np.diff(self._partition.ranges)[:, 0]

    def add_tree(self, tree: Tree, output: int, config: LearnerConfig) -> None:
        self._partition.add_leaves(tree, tree.values(config)[:, 0], self._margins[output])
        self._partition.restart()

    def loss(self) -> Array:
        """The total loss and the total weight."""
        losses = self._loss.of_rows(self._margins, self._targets)
        return np.array([self._total(losses), self._total(np.ones(self.rows, np.float32))])

    def _total(self, values: Array) -> float:
        weighted = values if self._weights is None else values * self._weights.astype(np.float64)
        return float(weighted.sum(dtype=np.float64))

    def _numbers(self, name: str, task: Task) -> Array:
        column = self._table[name]
        if name in task.vocabularies:
            column = pc.index_in(column, task.vocabularies[name]).cast(pa.float32())
        numbers: Array = column.to_numpy()
        return numbers
