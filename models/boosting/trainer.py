"""Boosts trees on a team's rows: in each round, one tree for each output."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from scorebeam.errors import DataError
from scorebeam.models.boosting import sampling
from scorebeam.models.boosting.binning import Bins, find_edges
from scorebeam.models.boosting.config import MAX_BARREN_ATTEMPTS, LearnerConfig
from scorebeam.models.boosting.pool import Pool
from scorebeam.models.boosting.shard import Shard, Task
from scorebeam.models.boosting.splitting import find_splits
from scorebeam.models.boosting.team import Team
from scorebeam.models.boosting.tree import GrownTree
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.kernels.columns import aligned

_SAMPLED_ROWS = 2**16


@dataclass
class TrainedTrees:
    task: Task
    config: LearnerConfig
    base_score: Array
    rounds: list[list[GrownTree]] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    best_round: int | None = None
    """Counted from 0. Set only under early stopping."""
    ran_dry: bool = False
    """Training ended because attempts kept yielding no split."""

    def importances(self) -> dict[str, float]:
        """Each feature's share of the gain up to the best round, largest first."""
        gains = np.zeros(len(self.task.features))
        used = None if self.best_round is None else self.best_round + 1
        for tree in itertools.chain(*self.rounds[:used]):
            np.add.at(gains, tree.feature, tree.gain)
        shares = zip(self.task.features, (gains / (gains.sum() or 1)).tolist(), strict=True)
        return dict(sorted(shares, key=lambda share: -share[1]))


class Trainer:
    def __init__(
        self,
        task: Task,
        config: LearnerConfig,
        training: Team,
        validation: Team | None,
        threads: int,
    ) -> None:
        self._task, self._config, self._pool = task, config, Pool(threads)
        self._training, self._validation = training, validation
        self._teams = [training, validation] if validation else [training]
        self._bins = self._find_bins()
        totals = [team.total(Shard.prepare, task, self._bins) for team in self._teams]
        if not all(total[0] for total in totals):
            raise DataError(f'Every weight in column "{task.weight}" is 0. Give some rows more.')
        self._base_score = task.loss.base_score(totals[0][1:] / totals[0][0]).astype(np.float32)

    def train(
        self, rounds: int, patience: int | None = None, report: Callable[[int], None] | None = None
    ) -> TrainedTrees:
        """Stops early once `patience` rounds have not lowered the validation loss."""
        trained = TrainedTrees(self._task, self._config, self._base_score)
        for team in self._teams:
            team.gather(Shard.start, self._task.loss.base_margin(self._base_score))
        barren, attempts = 0, itertools.count()
        while len(trained.rounds) < rounds and barren < MAX_BARREN_ATTEMPTS:
            trees = self._boost(next(attempts))
            barren = 0 if any(tree.size > 1 for tree in trees) else barren + 1
            if barren:
                continue
            trained.rounds.append(trees)
            if report:
                report(len(trained.rounds))
            if self._validation:
                trained.validation_losses.append(self.loss_on(self._validation))
                if patience:
                    trained.best_round = int(np.argmin(trained.validation_losses))
                    if len(trained.rounds) - trained.best_round > patience:
                        break
        trained.ran_dry = barren == MAX_BARREN_ATTEMPTS
        # A model that is all bias still needs a tree for its readers.
        trained.rounds = trained.rounds or [trees]
        return trained

    def loss_on(self, team: Team) -> float:
        weight, loss = team.total(Shard.loss)
        return self._task.loss.summarize(float(loss / weight))

    def _find_bins(self) -> Bins:
        features, vocabularies = self._task.features, self._task.vocabularies
        numeric = [name for name in features if name not in vocabularies]
        share = _SAMPLED_ROWS / self._training.rows
        samples = self._training.gather(Shard.sample, numeric, share, self._config.seed)
        pieces = dict(zip(numeric, zip(*samples, strict=True), strict=True))
        edges = [find_edges(np.concatenate(pieces.get(name, [[]]))) for name in features]
        return Bins(np.stack(edges), np.array([len(vocabularies.get(f, ())) for f in features]))

    def _boost(self, attempt: int) -> list[GrownTree]:
        moments = self._training.total(Shard.differentiate, self._config, attempt)
        features = sampling.chosen_features(self._config, attempt, len(self._task.features))
        trees = []
        for output, (squares, hessians) in enumerate(moments.tolist()):
            trees.append(self._grow(output, features, squares / hessians if hessians else 0))
            for team in self._teams:
                team.gather(Shard.add_tree, trees[-1], output, self._config)
        return trees

    def _grow(self, output: int, features: Array, dispersion: float) -> GrownTree:
        tree = GrownTree.seed(1, self._bins)
        histograms = self._training.total(Shard.histograms, output, np.zeros(1, np.int64))
        for depth in range(1, self._config.max_depth + 1):
            known = tree.size
            splits = find_splits(
                histograms, self._bins, features, self._config, self._pool, dispersion
            )
            tree = tree.grown(splits, self._bins)
            if tree.size == known or depth == self._config.max_depth:
                break
            parents = [histograms[node] for node in np.flatnonzero(splits.feature >= 0)]
            histograms = self._children(tree, output, parents)
        return tree

    def _children(self, tree: GrownTree, output: int, parents: list[Array]) -> Array:
        """The last layer's histograms. Of two siblings, the larger is its parent less the other."""
        first = tree.size - 2 * len(parents)
        counts = self._training.total(Shard.descend, tree)[first:]
        smaller = np.arange(0, len(counts), 2) + (counts[1::2] < counts[0::2])
        built = self._training.total(Shard.histograms, output, first + smaller)
        children = aligned((len(counts), *built.shape[1:]), built.dtype)

        def derive(some: slice) -> None:
            for child, own, parent in zip(smaller[some], built[some], parents[some], strict=True):
                children[child] = own
                np.subtract(parent, own, out=children[child ^ 1])

        self._pool.over_nodes(derive, built)
        return children
