"""Builds small SavedModels, and the tf.Example records to feed them."""

import pyarrow as pa

from scorebeam.models.saved_model.runtime import tf


def save_graph(path, build, **builder_options):
    """As TensorFlow 1 did. `build` returns the inputs and the outputs, each by name."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.predict_signature_def(*build())
        for variable in v1.global_variables():
            session.run(variable.initializer)
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, main_op=v1.tables_initializer()
        )
        builder.save(**builder_options)
    return path


def save_function(path, function, state=None, **specs):
    """As TensorFlow 2 does. `state` holds the variables and tables that `function` uses."""
    module = tf.Module()
    module.state = state
    traced = tf.function(function, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(module, str(path), signatures=traced)
    return path


def serialize(rows):
    """A null or an empty list is an absent feature."""
    records = []
    for row in rows:
        example = tf.train.Example()
        for name, value in row.items():
            for item in value if isinstance(value, list) else [] if value is None else [value]:
                feature = example.features.feature[name]
                if isinstance(item, str | bytes):
                    feature.bytes_list.value.append(tf.compat.as_bytes(item))
                else:
                    kind = feature.int64_list if isinstance(item, int) else feature.float_list
                    kind.value.append(item)
        records.append(example.SerializeToString())
    return pa.array(records, pa.binary())
