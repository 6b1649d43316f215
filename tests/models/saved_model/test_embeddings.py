"""Lookups must give what TensorFlow gives for the untouched export, to the bit."""

import numpy as np
import pyarrow as pa
import pytest

from scorebeam.errors import DataError
from scorebeam.models.loading import load_model
from scorebeam.models.saved_model.runtime import tf
from tests.models.saved_model.exports import save_function, save_graph, serialize

v1, columns = tf.compat.v1, tf.compat.v1.feature_column
WORDS = ["", "a", "b", "c", "naïve", "nul\0", "long" * 20]
LENGTHS = {
    "one each": [1],
    "some missing": [0, 1],
    "all missing": [0],
    "several": [0, 1, 2, 11],
    "as many values as rows": [2, 0],
}


def feature_columns():
    hashed = columns.categorical_column_with_hash_bucket("word", 50)
    known = columns.categorical_column_with_vocabulary_list("word", WORDS[1:3])
    bucketed = columns.categorical_column_with_vocabulary_list("tag", WORDS[2:], num_oov_buckets=2)
    number = columns.categorical_column_with_identity("number", 9, default_value=0)
    crossed = columns.crossed_column(["word", "tag"], 30)
    weighted = columns.weighted_categorical_column(number, "weight")
    categories = [hashed, known, bucketed, number, crossed, weighted]
    spec = columns.make_parse_example_spec(categories)
    records = v1.placeholder(tf.string, [None])
    features = tf.io.parse_example(records, spec)

    def deep(*embedded):
        with v1.variable_scope(None, "deep"):
            return columns.input_layer(features, embedded)

    outputs = {
        f"{combiner}{index}": deep(columns.embedding_column(category, 3, combiner))
        for index, category in enumerate(categories)
        for combiner in (["sum", "mean", "sqrtn"] if index < 2 else ["mean"])
    }
    outputs["shared"] = deep(*columns.shared_embedding_columns([hashed], 2))
    outputs["clipped"] = deep(columns.embedding_column(hashed, 4, max_norm=0.1))
    with v1.variable_scope("parts", partitioner=v1.fixed_size_partitioner(2)):
        outputs["partitioned"] = deep(columns.embedding_column(hashed, 2))
    with v1.variable_scope("old", use_resource=False):
        outputs["old"] = deep(columns.embedding_column(bucketed, 2))
    outputs["wide"] = columns.linear_model(features, categories[1:])
    for variable in v1.global_variables():  # The linear model's start as zeros.
        variable._initializer_op = variable.assign(tf.random.normal(variable.shape, seed=1))
    return {"records": records}, outputs


def random_rows(lengths):
    random = np.random.default_rng(len(lengths))
    rows = []
    for count in np.resize(lengths, 48).tolist():
        words, tags = ([WORDS[i] for i in random.integers(len(WORDS), size=count)] for _ in "wt")
        numbers, weights = random.integers(-1, 12, count), random.integers(-1, 4, count) / 2
        rows.append(
            {"word": words, "tag": tags, "number": numbers.tolist(), "weight": weights.tolist()}
        )
    return rows


def assert_same_bits(scored, expected):
    for name, tensor in expected.items():
        found = np.array(scored[name].to_pylist(), np.float32)
        assert found.tobytes() == np.asarray(tensor).tobytes(), name


@pytest.fixture(scope="module")
def estimator_style(tmp_path_factory):
    path = save_graph(tmp_path_factory.mktemp("columns") / "model", feature_columns)
    with tf.Graph().as_default(), v1.Session().as_default() as session:
        signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def
    outputs = {name: info.name for name, info in signature["serving_default"].outputs.items()}
    fed = signature["serving_default"].inputs["records"].name
    yield load_model(path), lambda records: session.run(outputs, {fed: records.to_pylist()})
    session.close()


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_feature_columns(estimator_style, lengths):
    model, tensorflow = estimator_style
    rows = random_rows(lengths)
    expected = tensorflow(serialize(rows))
    assert_same_bits(model.predict(pa.Table.from_pylist(rows)), expected)
    assert_same_bits(model.score_examples(serialize(rows)), expected)


def test_a_lookup_in_a_function_and_ids_that_are_out_of_range(tmp_path):
    weights = tf.Variable(tf.random.normal([5, 3], seed=1))
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(WORDS, tf.range(7, dtype=tf.int64)), -1
    )

    def embed(word):
        vectors = tf.nn.safe_embedding_lookup_sparse(weights, vocabulary.lookup(word))
        return {
            "vector": vectors,
            "first": tf.gather(weights, tf.zeros(tf.shape(vectors)[:1], tf.int32)),
        }

    spec = tf.SparseTensorSpec([None, None], tf.string)
    model = load_model(save_function(tmp_path, embed, (weights, vocabulary), word=spec))
    for words in [["a"], [], ["unknown"], [""]], [["a", "b", "a"], [], ["c"], ["unknown", "b"]]:
        expected = embed(tf.ragged.constant(words).to_sparse())
        assert_same_bits(model.predict(pa.table({"word": words})), expected)
    for words in [["nul\0"]], [["a", "nul\0"]]:
        with pytest.raises(DataError):
            model.predict(pa.table({"word": words}))


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_combiner_that_is_no_lookup(tmp_path, in_loop):
    """The places are not those of the Unique op, so the table may not be read with its input."""
    table = np.arange(20, dtype=np.float32).reshape(10, 2)

    def build():
        ids = v1.placeholder(tf.int32, [None])

        def combine(total):
            places, rows = tf.zeros_like(ids), tf.range(tf.size(ids))
            vectors = tf.gather(table, tf.unique(ids).y)
            return total + tf.sparse.segment_sum(vectors, places, rows)

        start = tf.zeros([tf.size(ids), 2])
        if not in_loop:
            return {"ids": ids}, {"total": combine(start)}
        v1.disable_control_flow_v2()
        try:
            [total] = tf.while_loop(
                lambda _: True, lambda t: [combine(t)], [start], maximum_iterations=1
            )
        finally:
            v1.enable_control_flow_v2()
        return {"ids": ids}, {"total": total}

    scored = load_model(save_graph(tmp_path / "model", build)).predict(pa.table({"ids": [4, 7, 1]}))
    assert scored["total"].to_pylist() == [[8, 9]] * 3


@pytest.mark.parametrize(
    ("make_mask", "expected"),
    [
        (lambda x: x > 0, [1, 2, 3, 4]),
        (lambda x: x[:2] > 0, [1, 2, 0, 0]),
        (lambda x: x - 2, [1, 3, 4, 0]),
        (lambda x: tf.reshape(x, [2, 2]) > 2, [2, 1, 2, 2]),
    ],
    ids=["all", "shorter", "numbers", "matrix"],
)
def test_only_a_mask_that_keeps_every_row_is_skipped(tmp_path, make_mask, expected):
    def build():
        x = v1.placeholder(tf.int32, [4])
        kept = tf.gather(x, tf.reshape(tf.where(make_mask(x)), [-1]))
        return {"x": x}, {"kept": tf.reshape(tf.pad(kept, [[0, 4]])[:4], [4])}

    model = load_model(save_graph(tmp_path / "model", build))
    assert model.predict(pa.table({"x": [1, 2, 3, 4]}))["kept"].to_pylist() == expected
