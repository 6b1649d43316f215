"""Scores the trees with plain TensorFlow ops, so that an export needs nothing of ours."""

from typing import Any

import tensorflow as tf

from scorebeam.models.boosting.binning import FIRST_BIN
from scorebeam.models.estimator.gbdt.features import Matrix


def tree_logits(model: Any, matrix: Matrix) -> tf.Tensor:
    """`model` is a `streaming.Model` of tensors. All rows descend all trees together."""
    values = matrix.values
    on_set = tf.gather(matrix.categories > 0, model.feature)

    def descend(nodes: tf.Tensor) -> list[tf.Tensor]:
        value = tf.gather(values, tf.gather(model.feature, nodes), batch_dims=1)
        is_missing, is_id = tf.math.is_nan(value), tf.gather(on_set, nodes)
        bins = tf.cast(tf.where(is_id & ~is_missing, value + FIRST_BIN, 0), tf.int64)
        goes_right = tf.where(
            is_missing | is_id,
            _has_bit(model.sides, nodes, bins),
            value >= tf.gather(model.threshold, nodes),
        )
        left = tf.gather(model.left, nodes)
        return [tf.where(left < 0, nodes, left + tf.cast(goes_right, tf.int64))]

    [leaves] = tf.while_loop(
        lambda nodes: tf.reduce_any(tf.gather(model.left, nodes) >= 0),
        descend,
        [tf.tile(model.roots[tf.newaxis], [tf.shape(values)[0], 1])],
        shape_invariants=[tf.TensorShape([None, None])],
    )
    return model.bias + tf.reduce_sum(tf.gather(model.value, leaves), axis=1)


def _has_bit(sides: tf.Tensor, nodes: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    width = tf.shape(sides, tf.int64)[1]
    byte = tf.gather(tf.reshape(sides, [-1]), nodes * width + bits // 8)
    return tf.cast(tf.bitwise.right_shift(byte, tf.cast(bits % 8, tf.uint8)) & 1, tf.bool)
