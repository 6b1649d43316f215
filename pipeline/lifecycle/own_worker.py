"""Imported by a local Dask worker that the command started, and by nothing else."""

from scorebeam.pipeline.lifecycle import startup
from scorebeam.pipeline.settings.jobs import RunnerSettings

startup.tune_process()
startup.import_libraries(RunnerSettings())
