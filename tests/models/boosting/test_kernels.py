"""Each fast kernel against a naive twin."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorebeam.models.boosting.binning import NUMERIC_BINS, Bins, find_edges
from scorebeam.models.boosting.config import LearnerConfig
from scorebeam.models.boosting.histogram import build_histograms
from scorebeam.models.boosting.partition import RowsByNode
from scorebeam.models.boosting.splitting import find_splits
from scorebeam.models.boosting.tree import GrownTree

seeds = st.integers(0, 2**32)


def make_rows(random, rows, categories, distinct=9):
    values = np.stack([random.integers(0, count or distinct, rows) for count in categories])
    values = np.where(random.random(values.shape) < 0.1, np.nan, values).astype(np.float32)
    bins = Bins(np.stack([find_edges(column) for column in values]), np.array(categories))
    return values, bins, bins.apply(values, rows)


def make_gradients(random, rows, outputs=1):
    pairs = random.normal(size=(outputs, rows)), random.uniform(0.1, 1, (outputs, rows))
    return np.stack(pairs, axis=2).astype(np.float32)


def root_histograms(binned, bins, gradients):
    rows = RowsByNode(binned.by_feature)
    return build_histograms(binned.by_row, bins.starts, gradients, rows.order, rows.ranges)


@given(st.lists(st.floats(width=32), max_size=30), st.lists(st.floats(width=32), max_size=30))
def test_a_bin_counts_the_edges_reached_and_distinct_values_stay_apart(sampled, others):
    edges = find_edges(np.array(sampled, np.float32))
    values = np.array(sampled + others, np.float32)
    binned = Bins(edges[None], np.zeros(1, int)).apply([values], len(values))
    expected = [sum(value >= edge for edge in edges) for value in values]
    assert binned.by_feature[0].tolist() == binned.by_row[:, 0].tolist() == expected
    finite = np.isfinite(sampled)
    assert len(set(np.compress(finite, expected[: len(sampled)]))) == len(
        set(np.compress(finite, sampled))
    )
    assert not np.isinf(edges[1:]).any()


def test_a_common_value_leaves_the_other_bins_to_the_rest():
    values = np.concatenate([np.zeros(90_000), np.arange(1, 10_001)]).astype(np.float32)
    bins = Bins(find_edges(values)[None], np.zeros(1, int))
    counts = np.bincount(bins.apply([values], len(values)).by_feature[0])
    assert len(counts) == NUMERIC_BINS
    assert counts[2] == 90_000
    assert counts[3:].max() < 45


@settings(max_examples=25)
@given(seeds, st.integers(1, 19), st.sampled_from([0, 1, 50, 9000]), st.sampled_from([5, 300]))
def test_histograms_sum_each_nodes_rows(seed, features, rows, categories):
    random = np.random.default_rng(seed)
    _, bins, binned = make_rows(random, rows, [0] * (features - 1) + [categories], distinct=400)
    gradients, order = make_gradients(random, rows, 2), random.permutation(rows).astype(np.uint32)
    ranges = np.sort(random.integers(0, rows + 1, (3, 2)))
    expected = np.zeros((3, 2, bins.starts[-1], 2))
    for node, output, feature in np.ndindex(3, 2, features):
        own = order[slice(*ranges[node])]
        slots = bins.starts[feature] + binned.by_feature[feature, own]
        np.add.at(expected[node, output], slots, gradients[output, own])
    found = build_histograms(binned.by_row, bins.starts, gradients, order, ranges)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def naive_gain(right, gradients, config):
    def score(rows):
        gradient, hessian = gradients[:, rows].sum(axis=1, dtype=float).T
        return (np.maximum(abs(gradient) - config.l1, 0) ** 2 / (hessian + config.l2)).sum()

    if min(gradients[:, rows, 1].sum() for rows in (right, ~right)) < config.min_node_weight:
        return 0
    return score(right) + score(~right) - score(right | ~right)


@settings(max_examples=40)
@given(seeds, st.integers(1, 3), st.sampled_from([0, 2]), st.sampled_from([0.01, 8]))
def test_the_best_threshold_is_found(seed, outputs, l1, min_node_weight):
    random = np.random.default_rng(seed)
    config = LearnerConfig(l1=l1, min_node_weight=min_node_weight)
    values, bins, binned = make_rows(random, 60, [0, 0, 0])
    gradients, allowed = make_gradients(random, 60, outputs), np.array([0, 2])
    best = max(
        naive_gain(np.where(np.isnan(column), missing, column >= threshold), gradients, config)
        for column, threshold, missing in itertools.product(
            values[allowed], range(9), [False, True]
        )
    )
    splits = find_splits(root_histograms(binned, bins, gradients), bins, allowed, config)
    [feature], [threshold], [goes_right], [gain], [sums] = splits
    assert gain == pytest.approx(best)
    assert (feature >= 0) == (best > 0)
    if feature >= 0:
        right = goes_right[binned.by_feature[feature]]
        column = values[feature]
        assert (right == np.where(np.isnan(column), goes_right[0], column >= threshold)).all()
        assert naive_gain(right, gradients, config) == pytest.approx(best)
        np.testing.assert_allclose(sums[1], gradients[:, right].sum(axis=1, dtype=float))


@settings(max_examples=25)
@given(seeds)
def test_the_best_set_of_categories_is_found(seed):
    random = np.random.default_rng(seed)
    config = LearnerConfig(l2=0, min_node_weight=0.01)
    _, bins, binned = make_rows(random, 20, [6])
    gradients, own = make_gradients(random, 20), binned.by_feature[0]
    sets = itertools.product([False, True], repeat=8)
    best = max(naive_gain(np.array(right)[own], gradients, config) for right in sets)
    splits = find_splits(root_histograms(binned, bins, gradients), bins, np.array([0]), config)
    [goes_right] = splits.goes_right
    assert splits.gain[0] == pytest.approx(best)
    assert naive_gain(goes_right[own], gradients, config) == pytest.approx(best)
    assert all(goes_right[absent] == goes_right[0] for absent in set(range(8)) - set(own))


@settings(max_examples=15)
@given(seeds, st.sampled_from([5, 300]), st.integers(2, 700))
def test_rows_reach_the_leaves_that_a_walk_gives(seed, categories, count):
    random = np.random.default_rng(seed)
    config = LearnerConfig()
    _, bins, binned = make_rows(random, count, [0, categories, 0], distinct=400)
    gradients = make_gradients(random, count)
    tree, rows, known = GrownTree.seed(1, bins), RowsByNode(binned.by_feature), 0
    for _ in range(4):
        rows.follow(tree)
        layer, known = rows.ranges[known:], tree.size
        histograms = build_histograms(binned.by_row, bins.starts, gradients, rows.order, layer)
        tree = tree.grown(find_splits(histograms, bins, np.arange(3), config), bins)

    def walk(row, node=0):
        if tree.left[node] < 0:
            return node
        sides = np.unpackbits(tree.sides[node], bitorder="little")
        return walk(row, tree.left[node] + sides[row[tree.feature[node]]])

    leaves = np.zeros(count, np.float32)
    rows.add_leaves(tree, np.arange(tree.size, dtype=np.float32), leaves)
    assert leaves.tolist() == [walk(row) for row in binned.by_row]
    for leaf in set(leaves) - {0}:
        expected = gradients[:, leaves == leaf].sum(axis=1, dtype=float)
        np.testing.assert_allclose(tree.sums[int(leaf)], expected, atol=1e-9)


@pytest.mark.parametrize(
    "bad", [{"max_depth": 13}, {"max_depth": 2.5}, {"l2": float("nan")}, {"row_fraction": 0}]
)
def test_a_bad_config_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LearnerConfig(**bad)


@settings(max_examples=20)
@given(seeds, st.sampled_from([30, 400]), st.sampled_from([0, 0.3, 2]))
def test_a_set_of_categories_is_chosen_by_its_gain_less_its_charge(seed, categories, dispersion):
    random, config = np.random.default_rng(seed), LearnerConfig()
    _, bins, binned = make_rows(random, 900, [categories])
    gradients, own = make_gradients(random, 900), binned.by_feature[0]
    sums = {bin_: gradients[0, own == bin_].sum(axis=0, dtype=float) for bin_ in set(own) - {0}}
    order = sorted(sums, key=lambda bin_: -sums[bin_][0] / (sums[bin_][1] + config.l2))

    def charged_and_whole_gain(left, missing):
        gain = naive_gain(np.isin(own, order[left:] + missing), gradients, config)
        chance = max(dispersion * math.log(math.comb(len(order), left) / NUMERIC_BINS), 0)
        return max(gain - chance**2 / gain, gain / 100) if gain > 0 else gain, gain

    candidates = itertools.product(range(len(order)), [[], [0]])
    _, gain = max(itertools.starmap(charged_and_whole_gain, candidates))
    histograms = root_histograms(binned, bins, gradients)
    splits = find_splits(histograms, bins, np.array([0]), config, dispersion=dispersion)
    assert splits.gain[0] == pytest.approx(gain)
    assert naive_gain(splits.goes_right[0, own], gradients, config) == pytest.approx(gain)
