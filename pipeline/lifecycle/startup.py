"""Shortens start-up, which is most of the time that a small job takes.

Beam and Arrow each import every optional library that happens to be installed. A local run uses
none of them, so they are out of sight while those two load, and importable afterwards. That cannot
be undone, and so is only for a process of our own: a user's may want Beam's connectors.
"""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator

from scorebeam.pipeline.settings.jobs import RunnerSettings

_owns_process = False

_OPTIONAL = [
    *["apitools", "azure", "boto3", "bson", "hdfs", "pymongo"],
    *["apache_beam.io.gcp.bigquery", "google.api_core", "google.auth", "google.cloud"],
    *["dill", "pandas", "scipy"],
]


def tune_process() -> None:
    """For a process that does nothing but run our jobs. It has to come before Arrow's import."""
    global _owns_process
    _owns_process = True
    gc.set_threshold(200_000, 50, 100)
    # Arrow's allocator would soon hand back pages that the next batch faults in again.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    # So would glibc, until it has freed a block this large. This one's pages are never touched.
    bytes(31 * 2**20)
    # NumPy's idle BLAS threads would spin for a tenth of a second. This is a power of two cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def import_libraries(settings: RunnerSettings) -> None:
    if "apache_beam" in sys.modules:
        return
    is_lean = _owns_process and settings.runner == "DirectRunner"
    with _collector_paused(), _OutOfSight() if is_lean else contextlib.nullcontext():
        import apache_beam  # noqa: F401
        import pyarrow

        pyarrow.array([])  # Looks for pandas, and remembers the answer.
        if _owns_process:
            gc.freeze()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing Beam makes a million objects that live for ever, and each search visits them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _OutOfSight:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _OPTIONAL:
            raise ModuleNotFoundError(name=name)

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)
        logging.getLogger("apache_beam.io.mongodbio").disabled = True  # It misses `bson` aloud.

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)
