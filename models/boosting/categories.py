"""Splits on categories. In the order of their leaf values, a node's best set is a prefix."""

import numpy as np

from scorebeam.jit import compiled
from scorebeam.models.boosting.binning import FIRST_BIN, NUMERIC_BINS
from scorebeam.models.trees.forest import Array

_NEGLIGIBLE = 1e-10
"""What subtracting histograms leaves of a category that a node lacks, as a share of the node."""
_MOST_RANKED_BY_COUNTING = 256
_LOG_THRESHOLDS = np.log(NUMERIC_BINS)
_MOST_CHARGED = 0.99


@compiled
def sort_categories(histogram: Array, first: int, count: int, l2: float, order: Array) -> int:
    """Lists the bins of those that the node has, from `order[FIRST_BIN]` on, and counts them."""
    bins, keys = _leaf_values(histogram, first, count, l2)
    if len(keys) > _MOST_RANKED_BY_COUNTING:
        for place, source in enumerate(np.argsort(keys, kind="mergesort")):
            order[FIRST_BIN + place] = bins[source]
        return len(keys)
    for source in range(len(keys)):  # Quadratic, but vectorised and without a branch.
        place, key = FIRST_BIN, keys[source]
        for other in range(len(keys)):
            place += (keys[other] < key) | (keys[other] == key) & (other < source)
        order[place] = bins[source]
    return len(keys)


@compiled
def charge_for_sets(
    scores: Array, count: int, unsplit: float, dispersion: float, log_factorials: Array
) -> None:
    """Shrinks each cut's gain by how near it is to what so many sets would gain by chance.

    The best of n splits gains about `dispersion * log(n)` from noise alone, which would let a
    feature with many categories beat a useful one. Only the excess over a numeric feature counts.
    A little is always left: features that only matter together are found by useless-looking splits.
    """
    for left in range(1, count):
        log_sets = log_factorials[count] - log_factorials[left] - log_factorials[count - left]
        gain = scores[FIRST_BIN - 1 + left] - unsplit
        chance = dispersion * (log_sets - _LOG_THRESHOLDS)
        if chance > 0 and gain > 0:
            scores[FIRST_BIN - 1 + left] -= gain * min((chance / gain) ** 2, _MOST_CHARGED)


@compiled
def _leaf_values(histogram: Array, first: int, count: int, l2: float) -> tuple[Array, Array]:
    """Of the output on which the categories differ most. Float32 hides the sums' rounding."""
    whole, leading, widest = 0.0, 0, 0.0
    for output in range(len(histogram)):
        own, spread = histogram[output, first:], 0.0
        for at in range(count):
            gradient, hessian = own[at, 0], own[at, 1]
            whole += abs(gradient) + hessian
            spread += gradient * gradient / (abs(hessian) + l2 + _NEGLIGIBLE)
        if spread > widest:
            leading, widest = output, spread
    bins, keys, present = np.empty(count, np.uint16), np.empty(count, np.float32), 0
    for at in range(count):
        mass = 0.0
        for output in range(len(histogram)):
            mass += abs(histogram[output, first + at, 0]) + histogram[output, first + at, 1]
        gradient, hessian = histogram[leading, first + at, 0], histogram[leading, first + at, 1]
        bins[present], keys[present] = FIRST_BIN + at, -gradient / (abs(hessian) + l2 + _NEGLIGIBLE)
        present += mass > _NEGLIGIBLE * whole
    return bins[:present], keys[:present]
