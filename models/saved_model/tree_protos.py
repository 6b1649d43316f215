"""The messages in which TensorFlow's boosted trees were saved, which it no longer ships.

Only the fields that scoring reads are declared; protobuf skips the rest.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_PACKAGE = "scorebeam.old_trees"
_CHILDREN = {"left": (3, "int32"), "right": (4, "int32")}
_SPLIT = {"feature": (1, "int32"), **_CHILDREN, "dimension": (5, "int32")}
_ENSEMBLE = {"weights": (2, "[float]"), "metadata": (3, "[TreeMetadata]")}

# Each field's number and type; brackets mean repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Unread": {},
    "Vector": {"values": (1, "[float]")},
    "SparseVector": {"indices": (1, "[int32]"), "values": (2, "[float]")},
    "Leaf": {"vector": (1, "Vector"), "sparse": (2, "SparseVector"), "scalar": (3, "float")},
    "TreeMetadata": {"is_finalized": (3, "bool")},
    # BoostedTreesClassifier and BoostedTreesRegressor.
    "IntSplit": {**_SPLIT, "value": (2, "int64")},
    "CoreNode": {
        "leaf": (1, "Leaf"),
        "bucketized": (2, "IntSplit"),
        "categorical": (3, "IntSplit"),
        "unbucketized": (4, "Unread"),
    },
    "CoreTree": {"nodes": (1, "[CoreNode]")},
    "CoreEnsemble": {"trees": (1, "[CoreTree]"), **_ENSEMBLE},
    # tf.contrib.boosted_trees.
    "FloatSplit": {**_SPLIT, "value": (2, "float")},
    "SparseSplit": {"split": (1, "FloatSplit")},
    "ContribNode": {
        "leaf": (1, "Leaf"),
        "dense": (2, "FloatSplit"),
        "default_left": (3, "SparseSplit"),
        "default_right": (4, "SparseSplit"),
        "holds_id": (5, "IntSplit"),
        "set_membership": (6, "Unread"),
        "oblivious": (7, "Unread"),
        "oblivious_categorical": (8, "Unread"),
    },
    "ContribTree": {"nodes": (1, "[ContribNode]")},
    "ContribEnsemble": {"trees": (1, "[ContribTree]"), **_ENSEMBLE},
    "Averaging": {"last_trees": (1, "float"), "last_share": (2, "float")},
    "Learner": {
        "classes": (1, "uint32"),
        "growing_mode": (9, "int32"),
        "averaging": (11, "Averaging"),
    },
}
WHOLE_TREE = 1  # A growing mode.


def _build_classes() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="old_trees.proto", package=_PACKAGE)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            type_ = spelled.strip("[]")
            field = message.field.add(name=field_name, number=number)
            field.label = Field.LABEL_OPTIONAL if type_ == spelled else Field.LABEL_REPEATED
            if type_ in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{_PACKAGE}.{type_}"
            else:
                field.type = Field.Type.Value(f"TYPE_{type_.upper()}")
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{_PACKAGE}.{name}"] for name in _MESSAGES}


MESSAGES = _build_classes()
