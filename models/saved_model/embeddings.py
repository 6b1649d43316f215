"""Skips the combining of embeddings in each run where there is only one for a row.

Embedding and linear columns add up or average the vectors of a row's ids with a SparseSegment op,
which is slow even if no row has two. The sum or mean of one vector is that vector, to the bit, so
such a run only has to gather them. The graph checks this each time, and keeps the op for the rest.
"""

from collections.abc import Collection, Sequence
from typing import Any

from scorebeam.models.saved_model.graph import Graph, Node, data_inputs
from scorebeam.models.saved_model.runtime import tf

_COMBINERS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def skip_needless_combining(graph: Graph, targets: Sequence[str], fed: Collection[str]) -> None:
    """Every tensor keeps its name and its value. Those `fed` may not be what their ops compute."""
    nodes = graph.needed(targets)
    if all(node.op != "Enter" for node in nodes):  # New constants would fall outside a loop.
        for node in nodes:
            if node.op in _COMBINERS:
                _Lookup(graph, node, fed).add_branch()


class _Lookup:
    def __init__(self, graph: Graph, combiner: Node, fed: Collection[str]) -> None:
        self._graph, self._combiner, self._fed = graph, combiner, fed
        self._before = _control_inputs(combiner)

    def add_branch(self) -> None:
        node = self._combiner
        table, ids, id_type = self._table_and_ids()
        rows, row_type = data_inputs(node)[2], _type(node, "Tsegmentids")
        value_type = _type(node, "T")

        zero, one = (self._constant(number, row_type) for number in (0, 1))
        count = self._add("Size", ids, *self._before, T=id_type, out_type=row_type)
        each_once = self._add("Range", zero, count, one, Tidx=row_type)
        is_in_place = self._add("Equal", rows, each_once, T=row_type)
        is_single = self._add("All", is_in_place, zero, Tidx=row_type)
        switch = self._add("Switch", ids, is_single, T=id_type)
        types = {"Tparams": value_type, "Tindices": id_type, "Taxis": row_type}
        gathered = self._add("GatherV2", table, f"{switch}:1", zero, **types)
        types = {"T": value_type, "Tidx": id_type, "Tsegmentids": row_type}
        combined = self._add(node.op, table, f"{switch}:0", rows, **types)
        _become(node, "Merge", gathered, combined, T=value_type)
        node.attr["N"].i = 2

    def _table_and_ids(self) -> tuple[str, str, Any]:
        """A lookup gathers a vector for each distinct id, and has the op gather from those.

        TensorFlow's optimizer would cut that detour out, but does not see it past the new branch.
        """
        vectors, places, _ = data_inputs(self._combiner)
        gather = self._graph.node(gathered := self._origin(vectors))
        if gathered not in self._fed and self._gathers_rows(gather):
            table, distinct = data_inputs(gather)[:2]
            unique = self._graph.node(distinct := self._origin(distinct))
            outputs = [f"{unique.name}:0", f"{unique.name}:1"]
            is_detour = unique.op == "Unique" and outputs == [distinct, self._origin(places)]
            if is_detour and not any(output in self._fed for output in outputs):
                self._before += _control_inputs(gather) + _control_inputs(unique)
                if gather.op == "ResourceGather":
                    table = self._read_whole(gather)
                return table, unique.input[0], _type(unique, "T")
        return vectors, places, _type(self._combiner, "Tidx")

    def _gathers_rows(self, node: Node) -> bool:
        if "batch_dims" in node.attr and node.attr["batch_dims"].i:
            return False
        if node.op == "GatherV2":
            axis = self._graph.constant(node.input[2])
            return axis is not None and axis.tolist() == [0]
        return node.op in ("Gather", "ResourceGather")

    def _read_whole(self, gather: Node) -> str:
        """Free of cost, unless a ResourceGather has run: the variable is then copied when read."""
        (variable, ids), dtype = data_inputs(gather), _type(gather, "dtype")
        table = self._add("ReadVariableOp", variable, *_control_inputs(gather), dtype=dtype)
        _become(gather, "Gather", table, ids, Tparams=dtype, Tindices=_type(gather, "Tindices"))
        return table

    def _origin(self, tensor: str) -> str:
        for _ in self._graph.nodes:  # Bounded, since a damaged graph may have a cycle.
            if tensor in self._fed or (node := self._graph.node(tensor)).op != "Identity":
                break
            self._before += _control_inputs(node)
            [tensor] = data_inputs(node)
        return tensor

    def _constant(self, number: int, dtype: Any) -> str:
        name = self._add("Const", dtype=dtype)
        self._graph.node(name).attr["value"].tensor.CopyFrom(tf.make_tensor_proto(number, dtype))
        return name

    def _add(self, op: str, *inputs: str, **types: Any) -> str:
        name = f"{self._combiner.name}/scorebeam_{len(self._graph.nodes)}"
        node = self._graph.nodes[name] = tf.compat.v1.NodeDef(name=name)
        _become(node, op, *inputs, **types)
        return name


def _become(node: Node, op: str, *inputs: str, **types: Any) -> None:
    node.op, node.input[:] = op, inputs
    node.ClearField("attr")
    for name, dtype in types.items():
        node.attr[name].type = dtype.as_datatype_enum


def _type(node: Node, attr: str) -> Any:
    """An export may leave out the type of an index if that is the default."""
    return tf.as_dtype(node.attr[attr].type) if attr in node.attr else tf.int32


def _control_inputs(node: Node) -> list[str]:
    return [name for name in node.input if name.startswith("^")]
