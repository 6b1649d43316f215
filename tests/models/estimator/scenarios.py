"""Programs that run unchanged on tf.estimator and on ours. Each takes that namespace as `e`."""

import glob
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import saved_model_pb2

EXPECTED = Path(__file__).parent / "expected"
fc = tf.feature_column

random = np.random.RandomState(0)
ROWS = 7
FEATURES = {
    "x": random.normal(size=(ROWS, 2)).astype("f4"),
    "city": random.choice(["oslo", "lima", "pune"], ROWS),
    "w": random.uniform(0, 3, ROWS).astype("f4"),
}
LOGITS = random.normal(scale=2, size=(ROWS, 6)).astype("f4")
LABELS = {
    "flag": np.array([0, 1, 1, 0, 1, 0, 0]),
    "soft": random.uniform(size=ROWS).astype("f4"),
    "word": np.array(["no", "yes", "yes", "yes", "no", "no", "yes"]),
    "kind": np.array([0, 2, 1, 1, 0, 2, 2]),
    "letter": np.array(list("abccbaa")),
    "pair": random.normal(size=(ROWS, 2)).astype("f4"),
}


def input_fn(label, features=FEATURES):
    labels = LABELS[label] if isinstance(label, str) else {name: LABELS[name] for name in label}
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels)).batch(4)


def plain(value):
    if isinstance(value, dict):
        return {k if isinstance(k, str) else "|".join(k): plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode() if isinstance(value, bytes) else value


def signatures(folder):
    saved = saved_model_pb2.SavedModel.FromString(
        Path(plain(folder), "saved_model.pb").read_bytes()
    )

    def described(tensors):
        return {
            name: f"{tf.as_dtype(t.dtype).name}{[dim.size for dim in t.tensor_shape.dim]}"
            for name, t in tensors.items()
        }

    return {
        name: {"method": s.method_name, "in": described(s.inputs), "out": described(s.outputs)}
        for name, s in saved.meta_graphs[0].signature_def.items()
    }


def scalars(folder):
    """Every scalar summary in a folder, as {tag: {step: value}}."""
    found = {}
    for path in glob.glob(os.path.join(folder, "events.*")):
        for event in tf.train.summary_iterator(path):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def three_heads(e):
    heads = [
        e.BinaryClassHead(name="flag", weight_column="w"),
        e.MultiClassHead(3, name="kind"),
        e.RegressionHead(2, name="pair"),
    ]
    return e.MultiHead(heads, [1.0, 0.5, 2.0])


HEADS = {
    "regression": ("pair", lambda e: e.RegressionHead(2, weight_column="w")),
    "regression_custom": (
        "soft",
        lambda e: e.RegressionHead(
            weight_column=fc.numeric_column("w", normalizer_fn=lambda w: w + 1),
            loss_reduction="sum",
            loss_fn=lambda labels, logits: tf.abs(labels - logits),
            inverse_link_fn=tf.exp,
            name="amount",
        ),
    ),
    "binary": ("word", lambda e: e.BinaryClassHead("w", [0.3, 0.75], ["no", "yes"])),
    "binary_soft": ("soft", lambda e: e.BinaryClassHead()),
    "multi_class": ("letter", lambda e: e.MultiClassHead(3, "w", ["c", "a", "b"])),
    "multi_head": (["flag", "kind", "pair"], three_heads),
}


def head_estimator(e, head, folder=None):
    def model_fn(features, labels, mode):
        logits = features["logits"][:, : head.logits_dimension]
        penalties = [tf.constant(0.25)]
        return head.create_estimator_spec(
            features, mode, logits, labels, regularization_losses=penalties
        )

    return e.Estimator(model_fn, folder)


def observe_head(e, case, folder):
    label, make = HEADS[case]
    model, data = head_estimator(e, make(e), folder), input_fn(label, FEATURES | {"logits": LOGITS})
    return plain({"predict": list(model.predict(data)), "evaluate": model.evaluate(data)})


def columns():
    x = fc.numeric_column("x", (2,))
    city = fc.categorical_column_with_vocabulary_list("city", ["oslo", "lima"], num_oov_buckets=1)
    bucket = fc.bucketized_column(fc.numeric_column("w"), [1.0, 2.0])
    hashed = fc.categorical_column_with_hash_bucket("city", 5)
    wide = [x, city, bucket, fc.crossed_column([bucket, city], 6)]
    return wide, [x, fc.embedding_column(hashed, 2), fc.indicator_column(city), bucket]


WIDE, DEEP = columns()
CANNED = {
    "dnn_classifier": ("flag", lambda e, to: e.DNNClassifier([4, 3], DEEP, to, weight_column="w")),
    "dnn_regressor": (
        "pair",
        lambda e, to: e.DNNRegressor([4], DEEP, to, 2, optimizer="Adam", batch_norm=True),
    ),
    "linear_classifier": (
        "letter",
        lambda e, to: e.LinearClassifier(WIDE, to, 3, label_vocabulary=["a", "b", "c"]),
    ),
    "linear_regressor": ("soft", lambda e, to: e.LinearRegressor(WIDE, to, optimizer="RMSProp")),
    "combined": (
        "kind",
        lambda e, to: e.DNNLinearCombinedClassifier(
            to, WIDE, dnn_feature_columns=DEEP, dnn_hidden_units=[3], n_classes=3
        ),
    ),
    "multi_head": (
        ["flag", "kind", "pair"],
        lambda e, to: e.DNNEstimator(three_heads(e), [4], DEEP, to, "SGD", tf.tanh),
    ),
}


def observe_canned(e, case, folder):
    """Starts from a checkpoint that the real Estimator wrote, and trains on from it."""
    label, make = CANNED[case]
    shutil.copytree(EXPECTED / case, folder, dirs_exist_ok=True)
    model, data = make(e, folder), input_fn(label)
    spec = fc.make_parse_example_spec(WIDE + DEEP)
    receiver_fn = e.export.build_parsing_serving_input_receiver_fn(spec)
    seen = {
        "predict": list(model.predict(data))[:2],
        "signatures": signatures(model.export_saved_model(f"{folder}/export", receiver_fn)),
        "evaluate_after_training": model.train(data).evaluate(data),
    }
    names = [name for name in model.get_variable_names() if name.startswith(("dnn/", "linear/"))]
    weights = [name for name in names if name.split("/")[-1].islower() and "power" not in name]
    return plain(seen | {"weights": {name: model.get_variable_value(name) for name in weights}})


def counter(e, **overrides):
    """A model whose one variable, which is also its loss, goes up by 10 with each step."""

    def model_fn(features, labels, mode):
        total = tf.get_variable("total", initializer=0.0)
        with tf.control_dependencies([features["x"]]):
            loss = tf.identity(total)
        with tf.control_dependencies([loss]):
            train_op = tf.group(total.assign_add(10), tf.train.get_global_step().assign_add(1))
        fields = {
            "predictions": {"y": features["x"] + total},
            "loss": loss,
            "train_op": train_op,
            "eval_metric_ops": {"mean_x": tf.metrics.mean(features["x"])},
        }
        return e.EstimatorSpec(mode, **fields | {k: make() for k, make in overrides.items()})

    return model_fn


def counting():
    return tf.data.Dataset.range(20).map(lambda i: {"x": [tf.cast(i, tf.float32)]})


class Diary(tf.train.SessionRunHook, tf.train.CheckpointSaverListener):
    def __init__(self):
        self.calls = []

    def begin(self):
        self.calls.append("begin")

    def after_create_session(self, session, coord):
        self.calls.append(f"session {session.run(tf.train.get_global_step(session.graph))}")

    def after_run(self, run_context, run_values):
        self.calls.append("run")

    def before_save(self, session, global_step_value):
        self.calls.append(f"saving {global_step_value}")

    def after_save(self, session, global_step_value):
        self.calls.append(f"saved {global_step_value}")

    def end(self, session, global_step_value=None):
        self.calls.append(f"end {global_step_value}")


def observe_steps(e, folder):
    config = e.RunConfig(save_checkpoints_steps=3, save_summary_steps=4, keep_checkpoint_max=2)
    model = e.Estimator(counter(e), folder, config)
    diaries = {name: Diary() for name in ["train", "saves", "resume", "evaluate", "predict"]}
    model.train(counting, steps=7, saving_listeners=[diaries["saves"]])
    model.train(counting, [diaries["train"]], max_steps=5)
    model.train(counting, [diaries["resume"]], max_steps=9)
    seen = {
        "evaluate": model.evaluate(counting, 3, [diaries["evaluate"]], name="three"),
        "predict": list(model.predict(lambda: counting().take(2), hooks=[diaries["predict"]])),
        "to_the_end": model.train(counting).evaluate(counting),
        "stopped": model.train(counting, [e.StopAtStepHook(2)]).get_variable_value("global_step"),
        "latest": os.path.basename(model.latest_checkpoint()),
        "eval_dir": os.path.relpath(model.eval_dir("three"), folder),
        "loss_summaries": sorted(scalars(folder)["loss"].items()),
        "eval_summaries": {k: list(v.items()) for k, v in scalars(model.eval_dir()).items()},
    }
    hook = getattr(e, "experimental", e).InMemoryEvaluatorHook(model, counting, 2, None, "live", 4)
    model.train(counting, [hook], steps=10)
    seen["in_memory"] = sorted(scalars(model.eval_dir("live"))["loss"].items())
    like = {"x": tf.zeros([5])}
    receiver_fn = e.export.build_raw_serving_input_receiver_fn(like)
    seen["raw_signatures"] = signatures(model.export_saved_model(f"{folder}/export", receiver_fn))
    return plain(seen | {"diaries": {name: diary.calls for name, diary in diaries.items()}})


def observe_error(e, case, folder):
    """The nearest class of Python's or TensorFlow's that the mistake raises."""

    def model(**overrides):
        return e.Estimator(counter(e, **overrides), folder)

    try:
        MISTAKES[case](e, model)
    except Exception as error:
        kinds = type(error).__mro__
        return next(k.__name__ for k in kinds if not k.__module__.startswith("scorebeam"))
    return None


def evaluate_head(e, head, label):
    data = input_fn(label, FEATURES | {"logits": LOGITS})
    return head_estimator(e, head, tempfile.mkdtemp()).evaluate(data)


def in_predict(e, **fields):
    with tf.Graph().as_default():
        outputs = {key: make(tf.ones([1])) for key, make in fields.items()}
        e.EstimatorSpec(e.ModeKeys.PREDICT, {"y": tf.ones([1])}, export_outputs=outputs)


MISTAKES = {
    "no features argument": lambda e, model: e.Estimator(lambda labels: None),
    "unknown argument": lambda e, model: e.Estimator(lambda features, other=1: None),
    "unused params": lambda e, model: e.Estimator(lambda features: None, params={"a": 1}),
    "unused labels": lambda e, model: e.Estimator(lambda features: None).train(input_fn("flag")),
    "no spec": lambda e, model: e.Estimator(lambda features: None).train(counting),
    "not a config": lambda e, model: e.Estimator(counter(e), config={"a": 1}),
    "two folders": lambda e, model: e.Estimator(counter(e), "a", e.RunConfig("b")),
    "two intervals": lambda e, model: e.RunConfig(None, None, 100, 1, 1),
    "negative interval": lambda e, model: e.RunConfig(save_summary_steps=-1),
    "two limits": lambda e, model: model().train(counting, steps=1, max_steps=1),
    "zero steps": lambda e, model: model().train(counting, steps=0),
    "zero evaluation steps": lambda e, model: model().evaluate(counting, steps=0),
    "not a hook": lambda e, model: model().train(counting, [print]),
    "three inputs": lambda e, model: model().train(lambda: (1, 2, 3)),
    "no train_op": lambda e, model: model(train_op=lambda: None).train(counting),
    "text train_op": lambda e, model: model(train_op=lambda: "op").train(counting),
    "plain loss": lambda e, model: model(loss=lambda: 1.0).train(counting),
    "vector loss": lambda e, model: model(loss=lambda: tf.ones([2])).train(counting),
    "nan loss": lambda e, model: model(loss=lambda: tf.constant(np.nan)).train(counting),
    "bare metric": lambda e, model: model(eval_metric_ops=lambda: {"a": tf.ones([])}).train(
        counting
    ),
    "loss metric": lambda e, model: model(
        eval_metric_ops=lambda: {"loss": tf.metrics.mean(1.0)}
    ).evaluate(counting),
    "unknown predict key": lambda e, model: next(model().predict(counting, ["z"])),
    "uneven predictions": lambda e, model: next(
        model(predictions=lambda: {"a": tf.ones([1]), "b": tf.ones([2])}).predict(counting)
    ),
    "export untrained": lambda e, model: model().export_saved_model("unused", lambda: None),
    "bare export output": lambda e, model: in_predict(e, a=tf.identity),
    "no default output": lambda e, model: in_predict(
        e, a=e.export.PredictOutput, b=e.export.RegressionOutput
    ),
    "float classes": lambda e, model: e.export.ClassificationOutput(classes=tf.ones([1])),
    "metric_fn argument": lambda e, model: e.add_metrics(model(), lambda features, other: {}),
    "threshold": lambda e, model: e.BinaryClassHead(thresholds=[1.0]),
    "nameless head": lambda e, model: e.MultiHead([e.BinaryClassHead()]),
    "label too high": lambda e, model: evaluate_head(e, e.BinaryClassHead(), "kind"),
    "unknown label": lambda e, model: evaluate_head(
        e, e.MultiClassHead(3, label_vocabulary=["a", "b", "z"]), "letter"
    ),
    "text without vocabulary": lambda e, model: evaluate_head(e, e.MultiClassHead(3), "letter"),
    "float class ids": lambda e, model: evaluate_head(e, e.MultiClassHead(3), "soft"),
    "label width": lambda e, model: evaluate_head(e, e.RegressionHead(3), "pair"),
    "no columns": lambda e, model: e.DNNLinearCombinedRegressor(),
    "unknown optimizer": lambda e, model: e.LinearRegressor(WIDE, optimizer="Nope").train(
        input_fn("soft")
    ),
}
