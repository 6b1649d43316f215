"""Passes strings into and out of a graph as one run of bytes, which is how Arrow holds them.

TensorFlow's own way is a Python object for each value, made and read under Python's lock.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.columns.tensors import Array, StringTensor
from scorebeam.models.saved_model.runtime import tf


class StringFeed:
    """Adds the ops that cut the bytes up into `tensor`."""

    def __init__(self) -> None:
        data = tf.raw_ops.Placeholder(dtype=tf.string, shape=())
        starts, lengths, shape = (
            tf.raw_ops.Placeholder(dtype=tf.int64, shape=[None]) for _ in range(3)
        )
        self.placeholders = data, starts, lengths, shape
        self.tensor = tf.reshape(tf.strings.substr(data, starts, lengths), shape)

    @staticmethod
    def arrays(strings: StringTensor) -> tuple[Array, ...]:
        """What to feed to each of `placeholders`."""
        items = strings.items.cast(pa.large_binary())
        _, offsets, data = items.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(items) + 1, 8 * items.offset)
        joined = np.array(data[bounds[0] : bounds[-1]].to_pybytes(), object)
        return joined, bounds[:-1] - bounds[0], np.diff(bounds), np.array(strings.shape, np.int64)


def joined_with_lengths(tensor: Any) -> tuple[Any, Any]:
    return tf.strings.reduce_join(tf.reshape(tensor, [-1]), 0), tf.strings.length(tensor)


def fetched_strings(arrays: Iterator[Any]) -> StringTensor:
    """Takes the next two arrays, which are those of `joined_with_lengths`."""
    data, lengths = next(arrays), next(arrays)
    bounds = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    items = pa.Array.from_buffers(pa.large_binary(), lengths.size, buffers)
    return StringTensor(items, lengths.shape)
