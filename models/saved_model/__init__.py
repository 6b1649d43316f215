"""TensorFlow SavedModels, run in a session of their own.

`export` reads the files, and `inlining` makes one flat `graph` of them. `receiver` finds where
rows enter that graph (`parsing` reads the parse ops, `inputs` lays columns out as tensors), and
`outputs` brings tensors back to Arrow. `model` joins these around a `session`.
"""

from pathlib import Path

from scorebeam.models.model import Model
from scorebeam.models.options import ModelOptions


def load(path: Path, options: ModelOptions) -> Model:
    # Imported late, so that `runtime` can be imported without the rest.
    from scorebeam.models.saved_model.export import read_export
    from scorebeam.models.saved_model.model import SavedModel

    return SavedModel(read_export(path, options.signature), options)
