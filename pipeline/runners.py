"""Hands a graph to the Beam runner that the settings name."""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scorebeam.models.errors import RequestError, ScorebeamError, nearest
from scorebeam.models.model import usable_cores
from scorebeam.pipeline.options import flag
from scorebeam.pipeline.settings import RunnerSettings

_LOCAL_RUNNERS = ("direct", "fnapi")


@dataclass(frozen=True)
class Runner:
    name: str
    flags: list[str]

    def run(self, build: Callable[[Any], object]) -> None:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        # This warns that threads cannot run in parallel, but ours spend their time without the GIL.
        logging.getLogger("apache_beam.runners.portability.fn_api_runner.fn_runner").addFilter(
            _not_about_threads
        )
        pipeline = beam.Pipeline(self.name, PipelineOptions(self.flags))
        build(pipeline)
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            raise _original(error) from None


def choose_runner(settings: RunnerSettings) -> Runner:
    """Refuses what cannot work before anything is read or written."""
    if settings.beam_options:
        _refuse_unknown(settings)
    if settings.runner.lower().removesuffix("runner") in _LOCAL_RUNNERS:
        # Beam's own DirectRunner would first try to download Prism.
        workers = f"--direct_num_workers={settings.workers or usable_cores()}"
        name = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
        return Runner(name, [workers, *settings.beam_options])
    from apache_beam.runners import create_runner

    try:
        create_runner(settings.runner)
    except (ImportError, ValueError) as error:
        raise RequestError(f"--runner cannot be {settings.runner}: {error}") from None
    return Runner(settings.runner, settings.beam_options)


def _refuse_unknown(settings: RunnerSettings) -> None:
    """Beam's own parser drops a mistyped option without a word."""
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    parser = _BeamArgumentParser(
        allow_abbrev=False, exit_on_error=False, conflict_handler="resolve"
    )
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)
    try:
        unknown = parser.parse_known_args(settings.beam_options)[1]
    except argparse.ArgumentError as error:
        raise RequestError(f"Beam's {error}.") from None
    if unknown:
        name = unknown[0].partition("=")[0]
        known = [*map(flag, settings.options()), *parser._option_string_actions]
        close = nearest(name, known) if name.startswith("-") else None
        hint = f"Did you mean {close}?" if close else "See --help."
        raise RequestError(f"There is no option {name}. {hint}")


def _original(error: BaseException) -> BaseException:
    """Beam raises a copy of a step's error with the step's name added, or else a RuntimeError."""
    if "[while running" in str(error) and isinstance(error.__context__, ScorebeamError | OSError):
        return error.__context__
    return error


def _not_about_threads(record: logging.LogRecord) -> bool:
    return "direct_num_workers" not in record.getMessage()
