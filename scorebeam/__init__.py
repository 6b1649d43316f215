"""Batch prediction on Apache Beam. Importing this package loads neither Beam nor TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scorebeam.models.errors import DataError, LockedError, RequestError, ScorebeamError
    from scorebeam.models.loading import load_model
    from scorebeam.pipeline.api import rejoin, score
    from scorebeam.pipeline.evaluation.api import evaluate
    from scorebeam.pipeline.training.api import train

__all__ = [
    "DataError",
    "LockedError",
    "RequestError",
    "ScorebeamError",
    "evaluate",
    "load_model",
    "rejoin",
    "score",
    "train",
]

_HOMES = {
    "DataError": "models.errors",
    "LockedError": "models.errors",
    "RequestError": "models.errors",
    "ScorebeamError": "models.errors",
    "evaluate": "pipeline.evaluation.api",
    "load_model": "models.loading",
    "rejoin": "pipeline.api",
    "score": "pipeline.api",
    "train": "pipeline.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scorebeam' has no attribute {name!r}")
    return getattr(importlib.import_module(f"scorebeam.{_HOMES[name]}"), name)
