"""Random choices that follow from the seed and a row's number, however the rows are divided."""

import numpy as np

from scorebeam.models.boosting.config import LearnerConfig
from scorebeam.models.trees.forest import Array

_FOR_BINS, _FOR_ROWS, _FOR_FEATURES = range(3)


def bin_priorities(seed: int, first_row: int, count: int) -> Array:
    """A number from 0 to 1 for each row. Those with the lowest settle the bins' edges."""
    return _draws([seed, _FOR_BINS], first_row, count)


def chosen_rows(config: LearnerConfig, attempt: int, first_row: int, count: int) -> Array:
    return _draws([config.seed, _FOR_ROWS, attempt], first_row, count) < config.row_fraction


def chosen_features(config: LearnerConfig, attempt: int, count: int) -> Array:
    draws = _draws([config.seed, _FOR_FEATURES, attempt], 0, count)
    return np.sort(np.argsort(draws)[: max(round(count * config.feature_fraction), 1)])


def _draws(key: list[int], first: int, count: int) -> Array:
    return np.random.Generator(np.random.PCG64(key).advance(first)).random(count)
