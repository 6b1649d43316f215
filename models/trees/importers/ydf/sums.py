"""How each of YDF's learners turns the leaves that a row reaches into its predictions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scorebeam.models.trees import heads
from scorebeam.models.trees.forest import Array
from scorebeam.models.trees.importers.ydf.messages import Messages

_LINKS: dict[str, Callable[[Array], Array]] = {
    "BINOMIAL_LOG_LIKELIHOOD": heads.sigmoid,
    "BINARY_FOCAL_LOSS": heads.sigmoid,
    "MULTINOMIAL_LOG_LIKELIHOOD": heads.softmax,
    "POISSON": np.exp,
    "SQUARED_ERROR": heads.identity,
    "MEAN_AVERAGE_ERROR": heads.identity,
    "LAMBDA_MART_NDCG": heads.identity,
    "LAMBDA_MART_NDCG5": heads.identity,
    "XE_NDCG_MART": heads.identity,
}


class LeafSum(NamedTuple):
    base: Array
    values: Callable[[Messages], Array | None]
    """What leaves add to the margins, of shape [leaves, width]. None if they do not say."""
    link: Callable[[Array], Array]


def of_boosting(header: Any) -> LeafSum | None:
    losses = header.DESCRIPTOR.fields_by_name["loss"].enum_type.values_by_number
    link = _LINKS.get(losses[header.loss].name)
    if link is None or header.output_logits:
        return None
    return LeafSum(np.array(header.initial_predictions, np.float32), _amounts, link)


def of_random_forest(header: Any, model: Any) -> LeafSum | None:
    """As in YDF's fast engines, each leaf is divided before the sum. Its rounding decides ties."""
    trees, task = header.num_trees, model.task().name
    if task == "REGRESSION":
        return LeafSum(np.zeros(1, np.float32), lambda at: _amounts(at) / trees, heads.identity)
    if task != "CLASSIFICATION":
        return None
    classes = len(model.label_classes())

    def votes(leaves: Messages) -> Array:
        winner = leaves.field("classifier").numbers("top_value")
        chosen = winner[:, None] == np.arange(1, classes + 1)  # 0 is the unseen class.
        averaged: Array = chosen.astype(np.float32) / trees
        return averaged

    def shares(leaves: Messages) -> Array | None:
        distribution = leaves.field("classifier").field("distribution")
        counts, total = distribution.lists("counts")[0], distribution.numbers("sum")
        if len(counts) != len(leaves) * (classes + 1) or not total.all():
            return None
        averaged: Array = counts.reshape(len(leaves), -1)[:, 1:] / (total[:, None] * trees)
        return averaged.astype(np.float32)

    def chances(margins: Array) -> Array:
        return (margins[:, 1:] if classes == 2 else margins).clip(0, 1)

    values = votes if header.winner_take_all_inference else shares
    return LeafSum(np.zeros(classes, np.float32), values, chances)


def _amounts(leaves: Messages) -> Array:
    return leaves.field("regressor").numbers("top_value")[:, None]
