"""Putting values into variables: live ones, and checkpoints that Keras optimizers had a part in."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as tf1

# A tf.compat.v1 optimizer's name for a slot, and the name Keras 2 saved the same state under.
_KERAS_SLOTS = {
    "Adagrad": "Adagrad/{}/accumulator",
    "Adam": "Adam/{}/m",
    "Adam_1": "Adam/{}/v",
    "Ftrl": "Ftrl/{}/accumulator",
    "Ftrl_1": "Ftrl/{}/linear",
    "Momentum": "SGD/{}/momentum",
    "RMSProp": "RMSprop/{}/rms",
}


class WarmStartSettings(NamedTuple):
    """The arguments of `tf.compat.v1.train.warm_start`."""

    ckpt_to_initialize_from: str
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: Any = None
    var_name_to_prev_var_name: Any = None


def load_values(session: tf1.Session, values: Iterable[tuple[tf.Variable, Any]]) -> None:
    """Feeds each variable's initializer, since a finalized graph takes no new assignments."""
    feeds = {variable.initializer: value for variable, value in values}
    session.run(list(feeds), {op.inputs[1]: value for op, value in feeds.items()})


class ResumingSaver(tf1.train.Saver):
    """Also resumes training that a Keras 2 optimizer began, as in TensorFlow 2's canned models."""

    def restore(self, sess: tf1.Session, save_path: str) -> None:
        reader = tf.train.load_checkpoint(save_path)
        variables = sess.graph.get_collection(tf1.GraphKeys.GLOBAL_VARIABLES)
        if not all(reader.has_tensor(variable.op.name) for variable in variables):
            saved = reader.get_variable_to_shape_map()
            names = {re.sub(r"^training(_\d+)?/", "", name): name for name in saved}
            values = [(v, _saved_value(v, reader, names, sess)) for v in variables]
            if all(value is not None for _, value in values):
                load_values(sess, values)
                return
        super().restore(sess, save_path)


def _saved_value(
    variable: tf.Variable, reader: Any, names: dict[str, str], session: tf1.Session
) -> Any:
    name = variable.op.name
    owner, _, slot = name.rpartition("/")
    for candidate in (name, _KERAS_SLOTS.get(slot, "").format(owner)):
        if candidate in names:
            return reader.get_tensor(names[candidate])
    # Keras derived Adam's decay from the step, and kept no momentum for plain RMSprop.
    if re.fullmatch(r"beta[12]_power(_\d+)?", slot):
        return session.run(variable.initial_value) ** (reader.get_tensor("global_step") + 1)
    return session.run(variable.initial_value) if slot == "RMSProp_1" else None
