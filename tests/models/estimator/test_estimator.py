import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from scorebeam.models import estimator
from tests.models.estimator import scenarios
from tests.models.estimator.scenarios import Diary, counter, counting


def test_every_public_name_exists_and_others_are_refused_by_name():
    assert all(getattr(estimator, name) for name in [*estimator.__all__, *estimator._FROM_TRAIN])
    with pytest.raises(AttributeError, match="train_and_evaluate is not supported"):
        estimator.train_and_evaluate  # noqa: B018
    with pytest.raises(ValueError, match="train_distribute is not supported"):
        estimator.RunConfig(train_distribute=tf.distribute.get_strategy())


def test_eager_mode_stays_on_between_predictions(tmp_path):
    model = estimator.Estimator(counter(estimator), tmp_path).train(counting, steps=1)
    doubled = [(tf.constant(row["y"]) * 2).numpy() for row in model.predict(counting)]
    assert doubled == list(range(20, 60, 2))
    assert not tf1.get_default_graph().get_operations()


def test_predicts_chosen_keys_in_batches_from_an_older_checkpoint(tmp_path):
    model = estimator.Estimator(counter(estimator), tmp_path).train(counting, steps=1)
    older = model.latest_checkpoint()
    model = estimator.forward_features(model.train(counting, steps=1))
    batches = model.predict(counting, ["y"], checkpoint_path=older, yield_single_examples=False)
    assert scenarios.plain(next(batches)) == {"y": [10]}


def test_config_reads_tf_config(monkeypatch):
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"], "ps": ["localhost:3"]}
    settings = {"cluster": cluster, "task": {"type": "worker", "index": 0}, "model_dir": "there"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(settings))
    config = estimator.RunConfig().replace(save_checkpoints_steps=5)
    assert (config.num_worker_replicas, config.num_ps_replicas, config.is_chief) == (2, 1, False)
    assert (config.task_type, config.task_id, config.model_dir) == ("worker", 0, "there")
    assert config.cluster_spec.as_dict() == cluster
    assert (config.save_checkpoints_steps, config.save_checkpoints_secs) == (5, None)
    monkeypatch.setenv("TF_CONFIG", "{oops")
    with pytest.raises(ValueError, match="TF_CONFIG must hold a JSON object"):
        estimator.RunConfig()


def test_input_fn_gets_what_it_asks_for(tmp_path):
    def model_fn(features, mode, params):
        return estimator.EstimatorSpec(mode, features * params["scale"])

    def input_fn(mode, params, config):
        assert (mode, config.model_dir) == ("infer", str(tmp_path))
        return tf.data.Dataset.from_tensors([params["scale"], 1])

    model = estimator.Estimator(model_fn, tmp_path, params={"scale": 3})
    assert list(model.predict(input_fn)) == [9, 3]


def test_scaffold_and_hooks_of_the_spec_are_used(tmp_path):
    def scaffold():
        start = tf1.trainable_variables()[0].assign(5)
        return tf1.train.Scaffold(init_fn=lambda _, session: session.run(start))

    diary = Diary()
    hooks = {f"{kind}_hooks": lambda: [diary] for kind in ("training", "evaluation", "prediction")}
    model = estimator.Estimator(counter(estimator, scaffold=scaffold, **hooks), tmp_path)
    assert model.train(counting, steps=2).evaluate(counting, steps=1)["loss"] == 25
    next(model.predict(counting))
    assert diary.calls.count("run") == 4


def test_hook_that_fetches_nothing_stops_training(tmp_path):
    class Stop(estimator.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf1.train.get_global_step()) == 3:
                run_context.request_stop()

    model = estimator.Estimator(counter(estimator), tmp_path).train(counting, [Stop()])
    assert model.get_variable_value("total") == 30


def test_hooks_feed_fetch_and_trace(tmp_path):
    fetched = []

    class Trace(estimator.SessionRunHook):
        def before_run(self, run_context):
            options = tf1.RunOptions(trace_level=tf1.RunOptions.SOFTWARE_TRACE)
            return estimator.SessionRunArgs({"x": "x:0"}, options=options)

        def after_run(self, run_context, run_values):
            fetched.append((run_values.results, bool(run_values.run_metadata.step_stats.dev_stats)))

    def input_fn():
        return {"x": tf1.placeholder(tf.float32, [], "x")}

    feed = estimator.FeedFnHook(lambda: {"x:0": len(fetched)})
    model = estimator.Estimator(counter(estimator), tmp_path).train(input_fn, [feed, Trace()], 2)
    assert fetched == [({"x": 0}, True), ({"x": 1}, True)]
    with pytest.raises(ValueError, match='Two hooks feed "x:0"'):
        model.train(input_fn, [feed, feed], steps=1)


def test_listener_stops_training(tmp_path):
    class Stop(estimator.CheckpointSaverListener):
        def after_save(self, session, step):
            return step >= 4

    config = estimator.RunConfig(save_checkpoints_steps=2, log_step_count_steps=2)
    model = estimator.Estimator(counter(estimator), tmp_path, config)
    assert model.train(counting, saving_listeners=[Stop()]).get_variable_value("global_step") == 4
    assert list(scenarios.scalars(tmp_path)["global_step/sec"]) == [3]


def test_warm_start_takes_weights_but_not_the_step(tmp_path):
    estimator.Estimator(counter(estimator), tmp_path / "a").train(counting, steps=3)
    model = estimator.Estimator(counter(estimator), tmp_path / "b", warm_start_from=tmp_path / "a")
    metrics = model.train(counting, steps=1).evaluate(counting)
    assert (metrics["loss"], metrics["global_step"]) == (40, 1)


def test_checkpoint_of_another_model_is_refused(tmp_path):
    estimator.Estimator(counter(estimator), tmp_path).train(counting, steps=1)
    other = counter(estimator, loss=lambda: tf1.get_variable("other", []))
    with pytest.raises(tf.errors.NotFoundError, match="other"):
        estimator.Estimator(other, tmp_path).train(counting, steps=1)


def test_training_that_could_never_end_is_stopped(tmp_path):
    model = estimator.Estimator(counter(estimator, train_op=tf.no_op), tmp_path)
    with pytest.raises(ValueError, match="without advancing the global step"):
        model.train(lambda: {"x": tf.ones([1])}, steps=1)


def test_keras_optimizer_is_refused_rather_than_training_nothing(tmp_path):
    def train_op():
        (total,) = tf1.trainable_variables()
        return keras.optimizers.SGD().apply_gradients([(total * 2, total)])

    with pytest.raises(TypeError, match=r"tf\.compat\.v1\.train"):
        estimator.Estimator(counter(estimator, train_op=train_op), tmp_path).train(counting)
    canned = estimator.LinearRegressor(scenarios.WIDE[:1], tmp_path, optimizer=keras.optimizers.SGD)
    with pytest.raises(ValueError, match="Keras 3 optimizers are not supported"):
        canned.train(scenarios.input_fn("soft"))


def test_summary_and_text_metrics(tmp_path):
    def metrics():
        summary = tf1.summary.scalar("any", 3.0)
        return {"chart": (summary, tf.no_op()), "note": (tf.constant("hello"), tf.no_op())}

    model = estimator.Estimator(counter(estimator, eval_metric_ops=metrics), tmp_path)
    assert model.evaluate(counting)["note"] == b"hello"
    assert scenarios.scalars(model.eval_dir()) == {"chart/0": {0: 3}, "loss": {0: 0}}


def test_a_seed_repeats_training_and_dropout_is_off_in_prediction(tmp_path):
    def predictions(folder):
        config, data = estimator.RunConfig(tf_random_seed=1), scenarios.input_fn("soft")
        model = estimator.DNNRegressor([8], scenarios.DEEP[:1], folder, dropout=0.5, config=config)
        rows = model.train(data).predict(lambda: data().repeat(2))
        return [row["predictions"] for row in rows]

    first, second = predictions(tmp_path / "a"), predictions(tmp_path / "b")
    assert first == second
    assert first[: scenarios.ROWS] == first[scenarios.ROWS :]


def test_head_trains_with_an_optimizer(tmp_path):
    def model_fn(features, labels, mode):
        logits = tf.zeros_like(features["w"]) + tf1.get_variable("bias", initializer=0.0)
        optimizer = tf1.train.GradientDescentOptimizer(0.5)
        return estimator.RegressionHead().create_estimator_spec(
            features, mode, logits, labels, optimizer
        )

    model = estimator.Estimator(model_fn, tmp_path).train(scenarios.input_fn("soft"), steps=1)
    assert model.get_variable_value("bias") == pytest.approx(scenarios.LABELS["soft"][:4].mean())


def test_head_gives_each_examples_loss_and_weight():
    head, features = estimator.BinaryClassHead("w"), {"w": [2, 3]}
    losses = head.unweighted_loss([0, 1], [[0.0], [np.log(3)]], features)
    np.testing.assert_allclose(losses, [[np.log(2)], [np.log(4 / 3)]], rtol=1e-6)
    assert head.weights(features).numpy().tolist() == [[2], [3]]
    with pytest.raises(ValueError, match='weight column "w" is not among'):
        head.weights({"x": [1]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="One label per example"):
        estimator.RegressionHead().loss([1.0], [[0.0], [1.0]])
