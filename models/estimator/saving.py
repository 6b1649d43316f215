"""Writing a SavedModel into a timestamped folder."""

import logging
import os
import time
import uuid
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from scorebeam.models.estimator.export import TensorServingInputReceiver
from scorebeam.models.estimator.graphs import ModelGraph
from scorebeam.models.estimator.spec import DEFAULT_SIGNATURE, EstimatorSpec

logger = logging.getLogger(__name__)


def write_saved_model(
    model: ModelGraph,
    receiver: TensorServingInputReceiver,
    checkpoint: str,
    base: str,
    assets_extra: Mapping[str, str],
    as_text: bool,
) -> str:
    """The folder gets its name only when complete, so that a server never loads half of it."""
    staging = os.path.join(base, f"temp-{uuid.uuid4().hex}")
    scaffold = model.spec.scaffold
    with tf1.Session(graph=model.graph, config=model.config.session_config) as session:
        saver = scaffold.saver or tf1.train.Saver(sharded=True)
        saver.restore(session, checkpoint)
        setup = scaffold.local_init_op
        builder = tf1.saved_model.Builder(staging)
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            _signatures(model.spec, receiver),
            assets_collection=tf1.get_collection(tf1.GraphKeys.ASSET_FILEPATHS),
            clear_devices=True,
            main_op=scaffold.default_local_init_op() if setup is None else setup,
            strip_default_attrs=True,
            saver=saver,
        )
        builder.save(as_text)
    for name, source in assets_extra.items():
        target = os.path.join(staging, "assets.extra", name)
        tf.io.gfile.makedirs(os.path.dirname(target))
        tf.io.gfile.copy(source, target)
    folder = _next_version(base)
    tf.io.gfile.rename(staging, folder)
    return folder


def _signatures(spec: EstimatorSpec, receiver: TensorServingInputReceiver) -> dict[str, Any]:
    alternatives = receiver.receiver_tensors_alternatives
    receivers = {"": receiver.receiver_tensors} | {f"{n}:": t for n, t in alternatives.items()}
    signatures = {}
    for prefix, inputs in receivers.items():
        for name, output in spec.export_outputs.items():
            try:
                signatures[prefix + name] = output.as_signature_def(inputs)
            except ValueError as reason:
                level = logging.WARNING if prefix + name == DEFAULT_SIGNATURE else logging.INFO
                logger.log(level, 'The export has no signature "%s%s": %s', prefix, name, reason)
    return signatures


def _next_version(base: str) -> str:
    version = int(time.time())
    while tf.io.gfile.exists(folder := os.path.join(base, str(version))):
        version += 1
    return folder
