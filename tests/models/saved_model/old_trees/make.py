"""Makes the exports beside this file: rare kinds of old trees, scored on awkward rows.

Run it once with tensorflow==1.14.0 and once with tensorflow-cpu==2.8.4, each installed as
tests/fixtures/README.md describes. Each release scores a row at a time into `rows.json`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

SIZE = 300
TAGS = ["a", "b", "c", "d"]


def make_rows(rng, size, reals):
    return [
        {
            "x": rng.choice(reals, 1).tolist(),
            "pair": rng.choice(reals, 2).tolist(),
            "readings": rng.choice(reals, rng.randint(3)).tolist(),
            "tags": rng.choice(TAGS, rng.randint(3)).tolist(),
        }
        for _ in range(size)
    ]


def serialize(row):
    example = tf.train.Example()
    features = example.features.feature
    for name in "x", "pair", "readings":
        features[name].float_list.value.extend(row[name])
    features["tags"].bytes_list.value.extend(tag.encode() for tag in row["tags"])
    return example.SerializeToString()


def input_fn(classes, spec, single_tag=False):
    rows = make_rows(np.random.RandomState(0), SIZE, np.arange(-8, 9) / 4)
    if single_tag:  # Training takes one category a row.
        rows = [dict(row, tags=row["tags"][:1] or ["d"]) for row in rows]
    signal = [
        row["x"][0] - row["pair"][1] + sum(row["readings"]) + 2 * ("a" in row["tags"])
        for row in rows
    ]
    labels = np.digitize(signal, [0.5] if classes == 2 else [-0.5, 1.5]).astype(np.int32)
    return lambda: (tf.io.parse_example(list(map(serialize, rows)), spec), tf.constant(labels))


def contrib(classes=2, steps=40, **settings):
    from tensorflow.contrib import layers, learn
    from tensorflow.contrib.boosted_trees.estimator_batch import estimator
    from tensorflow.contrib.boosted_trees.proto import learner_pb2
    from tensorflow.contrib.layers.python.layers import feature_column

    config = learner_pb2.LearnerConfig(num_classes=classes, **settings)
    config.learning_rate_tuner.fixed.learning_rate = 0.3
    config.regularization.l2 = 1 / SIZE
    config.constraints.max_tree_depth = 4
    columns = [
        layers.real_valued_column("x"),
        layers.real_valued_column("pair", dimension=2),
        layers.sparse_column_with_keys("tags", TAGS),
    ]
    if "weak_learner_type" not in settings:
        columns.append(feature_column._real_valued_var_len_column("readings", is_sparse=True))
    trees = estimator.GradientBoostedDecisionTreeClassifier(
        config, SIZE, n_classes=classes, num_trees=50, feature_columns=columns, center_bias=False
    )
    spec = layers.create_feature_spec_for_parsing(columns)
    trees.fit(input_fn=input_fn(classes, spec), max_steps=steps)
    receiver = learn.utils.build_parsing_serving_input_fn(spec)
    return trees.export_savedmodel(tempfile.mkdtemp(), receiver)


def core(tags):
    columns = [tf.feature_column.numeric_column("x"), tf.feature_column.numeric_column("pair", 2)]
    columns.append(tags(tf.feature_column.categorical_column_with_vocabulary_list("tags", TAGS)))
    trees = tf.estimator.BoostedTreesClassifier(columns, 1, n_trees=10, max_depth=4)
    spec = tf.feature_column.make_parse_example_spec(columns)
    trees.train(input_fn(2, spec, single_tag=True), max_steps=23)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    return trees.export_saved_model(tempfile.mkdtemp(), receiver)


def keep(name, export):
    folder = Path(__file__).parent / name
    shutil.rmtree(str(folder), ignore_errors=True)
    shutil.copytree(export.decode(), str(folder))
    reals = [*np.arange(-9, 10) / 4, 0.1, -np.inf, np.inf, np.nan, np.nan]
    rows = make_rows(np.random.RandomState(1), 120, reals)
    with tf.Session(graph=tf.Graph()) as session:
        graph = tf.saved_model.loader.load(session, ["serve"], str(folder))
        signature = graph.signature_def["serving_default"]
        examples, scores = signature.inputs["inputs"].name, signature.outputs["scores"].name
        for row in rows:
            # Beside a row with tags, since BoostedTreesPredict reads past an empty tensor.
            batch = [serialize(row), serialize(dict(row, tags=TAGS, readings=[0, 0]))]
            row["scores"] = session.run(scores, {examples: batch})[0].tolist()
    (folder / "rows.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    if tf.__version__.startswith("1."):
        keep("contrib_unfinished", contrib(steps=19, growing_mode="WHOLE_TREE"))
        keep("contrib_tree_per_class", contrib(3, multi_class_strategy="TREE_PER_CLASS"))
        keep("contrib_vector_leaves", contrib(3, 20, multi_class_strategy="DIAGONAL_HESSIAN"))
        keep("contrib_oblivious", contrib(steps=5, weak_learner_type="OBLIVIOUS_DECISION_TREE"))
        keep("contrib_averaged", contrib(steps=5, averaging_config={"average_last_n_trees": 2}))
        keep("tf114_indicator", core(tf.feature_column.indicator_column))
    else:
        keep("tf28_categorical", core(lambda tags: tags))
