"""YDF's files of nodes. Each record is a node, then come its two subtrees, then the next tree."""

import gzip
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from scorebeam.jit import compiled_in_place
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.importers.ydf.messages import Messages

FORMATS = {"BLOB_SEQUENCE", "BLOB_SEQUENCE_GZIP"}
_HEADER_SIZE, _COMPRESSION_AT = 8, 4
_LENGTH_SIZE = 4


def read_trees(shards: Iterable[bytes]) -> Iterator[tuple[Messages, Array]]:
    """Each tree's nodes, and the position of each node's right child, or 0 at a leaf."""
    from yggdrasil_decision_forests.model.decision_tree.decision_tree_pb2 import Node

    data = np.frombuffer(b"".join(map(_records, shards)), np.uint8)
    bounds = np.empty(len(data) // _LENGTH_SIZE + 1, np.int64)
    bounds = bounds[: _find_records(data, bounds)]
    nodes = Messages(Node.DESCRIPTOR, data, bounds[:-1] + _LENGTH_SIZE, bounds[1:])
    right, roots, waiting = np.zeros((3, len(bounds)), np.int64)
    count = _link(nodes.field("condition").present, right, roots, waiting)
    for tree in itertools.starmap(slice, itertools.pairwise(roots[:count])):
        yield nodes.at(tree), right[tree]


def _records(shard: bytes) -> bytes | memoryview:
    records = memoryview(shard)[_HEADER_SIZE:]
    return gzip.decompress(records) if shard[_COMPRESSION_AT] else records


@compiled_in_place
def _find_records(data: Array, bounds: Array) -> int:
    """Fills in the bounds of the whole records, and counts the bounds."""
    at = count = 0
    while at <= len(data):
        bounds[count], count, length = at, count + 1, 0
        for byte in range(min(_LENGTH_SIZE, len(data) - at)):
            length |= data[at + byte] << 8 * byte
        at += _LENGTH_SIZE + length
    return count


@compiled_in_place
def _link(is_split: Array, right: Array, roots: Array, waiting: Array) -> int:
    """After a leaf comes the right child of the last split that lacks one, or else a root."""
    depth, count = 0, 1
    for node in range(len(is_split)):
        if is_split[node]:
            waiting[depth], depth = node, depth + 1
        elif depth:
            depth -= 1
            right[waiting[depth]] = node + 1 - roots[count - 1]
        else:
            roots[count], count = node + 1, count + 1
    return count
