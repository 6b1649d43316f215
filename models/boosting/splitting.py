"""Finds the best split of each node from its histogram."""

from typing import NamedTuple

import numpy as np

from scorebeam.errors import DataError
from scorebeam.jit import compiled
from scorebeam.models.boosting.binning import FIRST_BIN, Bins
from scorebeam.models.boosting.categories import charge_for_sets, sort_categories
from scorebeam.models.boosting.config import LearnerConfig
from scorebeam.models.boosting.pool import ALONE, Pool
from scorebeam.models.trees.forest import Array

_ROUNDING = 1e-10
"""Relative differences below this are noise. Among splits that close, the first wins."""


class Splits(NamedTuple):
    """One entry per node. Where `feature` is -1 there is no split, and the rest means nothing."""

    feature: Array
    threshold: Array
    goes_right: Array
    """A flag for each of the feature's bins."""
    gain: Array
    sums: Array
    """Of gradients and hessians: [nodes, left or right, outputs, 2]."""


def find_splits(
    histograms: Array,
    bins: Bins,
    features: Array,
    config: LearnerConfig,
    pool: Pool = ALONE,
    dispersion: float = 0.0,
) -> Splits:
    """Takes histograms of shape [nodes, outputs, bins, 2], and the features that may be used.

    `dispersion` is the rows' squared gradients over their hessians, and so the scale of the gains
    that chance gives.
    """
    require_finite(histograms[:, :, : bins.starts[1]])
    nodes, outputs = histograms.shape[:2]
    feature, cut, gain = np.full(nodes, -1), np.zeros(nodes, np.int64), np.zeros(nodes)
    goes_right, sums = np.zeros((nodes, bins.widest), bool), np.zeros((nodes, 2, outputs, 2))
    penalties = float(config.l1), float(config.l2), float(config.min_node_weight)
    layout = bins.starts, bins.categories, features

    def search(some: slice) -> None:
        results = feature[some], cut[some], goes_right[some], gain[some], sums[some]
        _search(histograms[some], *layout, penalties, float(dispersion), *results)

    pool.over_nodes(search, histograms)
    threshold = bins.edges[feature, cut]
    feature[gain <= config.tree_complexity] = -1
    return Splits(feature, threshold, goes_right, gain, sums)


def require_finite(sums: Array) -> None:
    if not np.isfinite(sums).all():
        raise DataError(
            "The gradients are not finite. Look for labels or weights that are NaN or huge."
        )


@compiled
def _search(
    histograms: Array,
    starts: Array,
    categories: Array,
    features: Array,
    penalties: tuple[float, float, float],
    dispersion: float,
    chosen: Array,
    cuts: Array,
    goes_right: Array,
    gains: Array,
    sums: Array,
) -> None:
    """A cut is the last place in a feature's order of bins that goes left."""
    widest = goes_right.shape[1]
    running, scores = np.empty((histograms.shape[1], 2, widest)), np.empty(widest)
    weights, log_factorials = np.empty(widest), np.zeros(widest)
    for count in range(2, categories.max() + 1):
        log_factorials[count] = log_factorials[count - 1] + np.log(count)
    ascending, by_value = np.arange(widest), np.arange(widest)
    for node in range(len(histograms)):
        histogram, best, unsplit = histograms[node], -1.0, 0.0
        for feature in features:
            start, count = starts[feature], categories[feature]
            order, last, present = ascending, starts[feature + 1] - start - 1, 0
            if count:
                present = sort_categories(
                    histogram, start + FIRST_BIN, count, penalties[1], by_value
                )
                order, last = by_value, FIRST_BIN + present - 1
            has_missing = _accumulate(histogram, start, order, last, running)
            if best < 0:
                best = unsplit = _total_score(running[:, :, last], penalties)
            for missing_right in range(1 + has_missing):
                _score_cuts(running, last, missing_right, penalties, scores, weights)
                charge_for_sets(scores, present, unsplit, dispersion, log_factorials)
                cut = _best_cut(scores, last, best)
                if cut:
                    best = scores[cut]
                    lean = _take_sums(running, last, cut, missing_right, sums[node])
                    chosen[node], cuts[node] = feature, 0 if count else cut
                    # With none to learn from, missing values join the heavier side. So does a
                    # category that the node lacks, as one that no node saw will.
                    goes_right[node] = missing_right if has_missing else lean > 1 + _ROUNDING
                    for place in range(FIRST_BIN if count else 1, last + 1):
                        goes_right[node, order[place]] = place > cut
        if chosen[node] >= 0:
            gains[node] = _total_score(sums[node].reshape(-1, 2), penalties) - unsplit


@compiled
def _accumulate(histogram: Array, start: int, order: Array, last: int, running: Array) -> bool:
    """Fills `running` with a feature's cumulative sums. Tells if any of its values are missing."""
    missing = whole = 0.0
    for output in range(len(histogram)):
        own = histogram[output, start:]
        gradient = hessian = 0.0
        for place in range(last + 1):
            bin_ = np.uint64(order[place])
            gradient += own[bin_, 0]
            hessian += own[bin_, 1]
            running[output, 0, place], running[output, 1, place] = gradient, hessian
        missing += own[0, 1]
        whole += hessian
    return missing > _ROUNDING * whole


@compiled
def _score_cuts(
    running: Array,
    last: int,
    missing_right: int,
    penalties: tuple[float, float, float],
    scores: Array,
    weights: Array,
) -> None:
    """Loops without branches, which LLVM vectorises. A cut that leaves a side too light gets 0."""
    for cut in range(last):
        scores[cut] = weights[cut] = 0
    total_weight = 0.0
    for output in range(len(running)):
        gradients, hessians = running[output, 0], running[output, 1]
        moved_gradient, moved_hessian = missing_right * gradients[0], missing_right * hessians[0]
        all_gradient, all_hessian = gradients[last], hessians[last]
        total_weight += all_hessian
        for cut in range(last):
            gradient, hessian = gradients[cut] - moved_gradient, hessians[cut] - moved_hessian
            right = _score(all_gradient - gradient, all_hessian - hessian, penalties)
            scores[cut] += _score(gradient, hessian, penalties) + right
            weights[cut] += hessian
    least = max(penalties[2] * (1 - _ROUNDING), total_weight * _ROUNDING)
    for cut in range(last):
        scores[cut] = scores[cut] if min(weights[cut], total_weight - weights[cut]) > least else 0


@compiled
def _score(gradient: float, hessian: float, penalties: tuple[float, float, float]) -> float:
    """Twice the loss that the best value for a leaf would save."""
    shrunk, curvature = max(abs(gradient) - penalties[0], 0.0), hessian + penalties[1]
    return shrunk * shrunk / curvature if curvature > 0 else 0.0


@compiled
def _total_score(sums: Array, penalties: tuple[float, float, float]) -> float:
    total = 0.0
    for leaf in range(len(sums)):
        total += _score(sums[leaf, 0], sums[leaf, 1], penalties)
    return total


@compiled
def _best_cut(scores: Array, last: int, best: float) -> int:
    """0 if none beats `best`. Mostly none does, which a vectorised count shows at little cost."""
    bar, better, chosen = best * (1 + _ROUNDING), 0, 0
    for cut in range(last):
        better += scores[cut] > bar
    for cut in range(1, last if better else 0):
        if scores[cut] > bar:
            bar, chosen = scores[cut] * (1 + _ROUNDING), cut
    return chosen


@compiled
def _take_sums(running: Array, last: int, cut: int, missing_right: int, sums: Array) -> float:
    """Fills in both children's sums, and gives the right one's weight over the left one's."""
    left_weight = right_weight = 0.0
    for output in range(len(running)):
        for half in range(2):
            left = running[output, half, cut] - missing_right * running[output, half, 0]
            sums[0, output, half], sums[1, output, half] = left, running[output, half, last] - left
        left_weight += sums[0, output, 1]
        right_weight += sums[1, output, 1]
    return right_weight / left_weight
