"""The commands as Python functions. Each takes the command's options, with underscores."""

from typing import Any

from scorebeam.pipeline.job import run_job
from scorebeam.pipeline.rejoin import RejoinJob
from scorebeam.pipeline.score import ScoreJob
from scorebeam.pipeline.settings import RejoinSettings, ScoreSettings


def score(**options: Any) -> dict[str, Any]:
    """Scores `input` with `model` into the folder `output`, and returns the manifest."""
    return run_job(ScoreJob, ScoreSettings.parse(options)).manifest


def rejoin(**options: Any) -> dict[str, Any]:
    """Joins `predictions` to `input` by `key` into the folder `output`; returns the manifest."""
    return run_job(RejoinJob, RejoinSettings.parse(options)).manifest
