"""Tells what kind of model a path holds, and loads it."""

import importlib
import os
from pathlib import Path
from typing import Any

from scorebeam.models.errors import RequestError
from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions
from scorebeam.models.versions import GRAPH_FILES, local_copy, newest_version


def load_model(path: str | os.PathLike[str], **options: Any) -> Model:
    """Loads a model of any supported kind. `ModelOptions` describes the options."""
    chosen = ModelOptions(**options)
    version = newest_version(path)
    local = local_copy(version)
    try:
        # Imported by name, so that a job pays only for the library that its model needs.
        loader = importlib.import_module(f"scorebeam.models.{_loader_for(local, chosen)}")
        model: Model = loader.load(local, chosen)
    except RequestError as error:
        raise RequestError(f"{version}: {error}") from error
    model.threads = chosen.threads
    return model


def _loader_for(path: Path, options: ModelOptions) -> str:
    """The module whose `load(path, options)` reads this model. Content decides, not the name."""
    if path.is_dir():
        if any((path / name).exists() for name in GRAPH_FILES):
            return "saved_model"
        raise RequestError(
            "this folder has no saved_model.pb. Name an export, a folder of timestamped exports "
            "or a model file; a training checkpoint has to be exported first."
        )
    with path.open("rb") as file:
        head = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip()
    if head.startswith(b"{"):
        return "trees.from_xgboost"
    if head.startswith(b"tree"):
        return "trees.from_lightgbm"
    if head.startswith(b"\x80"):
        raise RequestError(
            "this is a pickle, which can run any code as it loads. "
            "Save the model in its library's own format."
        )
    raise RequestError(
        "this is not a model that scorebeam reads. Give a SavedModel folder, an XGBoost JSON or "
        "UBJSON file, or a LightGBM text file."
    )
