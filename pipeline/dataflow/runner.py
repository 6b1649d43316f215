"""Submits a job to Dataflow and follows it. The job commits by itself, launcher or none."""

import itertools
import logging
import posixpath
import re
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.runners.dataflow.internal.apiclient import DataflowJobAlreadyExistsError
from google.api_core.exceptions import ClientError, Conflict, GoogleAPIError

from scorebeam.models import storage
from scorebeam.models.errors import LockedError, RequestError, ScorebeamError
from scorebeam.pipeline import stopping
from scorebeam.pipeline.commands.display import say
from scorebeam.pipeline.dataflow.service import DataflowJob, Service
from scorebeam.pipeline.runners.base import Build, OnLaunch
from scorebeam.pipeline.runners.portable import PortableRunner
from scorebeam.pipeline.settings import JobSettings, RunnerSettings
from scorebeam.transforms.ledger import digest

_POLL_SECONDS = (0.25, 0.5, 1, 2, 5, 10)


@dataclass(frozen=True)
class DataflowRunner(PortableRunner):
    job: DataflowJob
    makes_template: bool = False

    outlives_launcher = True

    @classmethod
    def of(cls, settings: RunnerSettings) -> "DataflowRunner":
        given = GoogleCloudOptions(settings.beam_options)
        _refuse_unworkable(settings, given)
        name = given.job_name or _job_name(settings)
        labels = {"scorebeam-command": settings.command, "scorebeam-version": version("scorebeam")}
        flags = [
            f"--job_name={name}",
            f"--temp_location={given.temp_location or given.staging_location}",
            *(f"--label={label}={_plain(text)}" for label, text in labels.items()),
            # Dataflow starts a process for each vCPU.
            "--beam_plugin=scorebeam.pipeline.runners.one_thread",
            *settings.beam_options,
        ]
        job = DataflowJob(project=given.project, region=given.region, name=name)
        return cls("DataflowRunner", flags, job, bool(given.template_location))

    def _run(self, build: Build, on_launch: OnLaunch) -> None:
        service = Service(self.flags)
        # Beam would log every option, whatever secret it holds.
        logging.getLogger(DataflowJobAlreadyExistsError.__module__).addFilter(_not_about_options)
        with self._pipeline(build) as pipeline:
            # A Flex Template's job exists, and is queued, before its launcher starts.
            job = (self.makes_template and service.running(self.job)) or self.job
            on_launch(job)
            with stopping.saying(
                f"The Dataflow job {job.name} may have been submitted, and if so it goes on. Run "
                "the same command again to find out."
            ):
                result = _submit(pipeline, job, on_launch)
        if not self.makes_template:
            job = job.model_copy(update={"id": result.job_id()})
            say(f"Submitted the Dataflow job {job.name} ({job.id}).")
            with stopping.saying(
                f"The Dataflow job {job.name} goes on, and will commit by itself. To cancel it, "
                f"keeping its finished work: {job.cancel_command}"
            ):
                _follow(job, service, on_launch)


def _submit(pipeline: Any, job: DataflowJob, on_launch: OnLaunch) -> Any:
    try:
        return pipeline.run()
    except (DataflowJobAlreadyExistsError, Conflict):
        on_launch(None)  # The job of that name is not ours, and must not keep our lock.
        raise LockedError(
            f"A Dataflow job named {job.name} is running already. Wait for it to end, or cancel it."
        ) from None
    except GoogleAPIError as error:
        kind = RequestError if isinstance(error, ClientError) else ScorebeamError
        raise kind(f"Dataflow did not take the job: {error}") from None


def _follow(job: DataflowJob, service: Service, on_launch: OnLaunch) -> None:
    try:
        on_launch(job)
    except (LockedError, OSError):  # The lock has the job's name, or the job has released it.
        logging.getLogger(__name__).info("The lock does not have the job's ID, %s.", job.id)
    for pause in itertools.chain(_POLL_SECONDS, itertools.repeat(_POLL_SECONDS[-1])):
        time.sleep(pause)
        if ending := service.ending(job):
            break
    if ending != "DONE":
        lines = [
            f"The Dataflow job {job.name} ({job.id}) ended as {ending}.",
            *dict.fromkeys(service.errors(job)),
            "Finished work is kept: run the same command again to resume.",
        ]
        raise ScorebeamError("\n".join(lines))


def _refuse_unworkable(settings: RunnerSettings, given: Any) -> None:
    if lacking := [f"--{name}" for name in ("project", "region") if not getattr(given, name)]:
        raise RequestError(f"Dataflow needs {' and '.join(lacking)}.")
    # In place of a missing or local one, Beam would create a bucket.
    folders = [folder for folder in (given.temp_location, given.staging_location) if folder]
    if not folders or not all(re.match(r"gs://[^/]+/.", folder) for folder in folders):
        raise RequestError(
            "Dataflow needs a folder for its own files: --temp_location gs://BUCKET/FOLDER. Any "
            "--staging_location has to be such a folder too."
        )
    paths = settings.model_dump(include={"input", "predictions", "output"}, exclude_none=True)
    for option, value in paths.items():
        for path in [value] if isinstance(value, str) else value:
            if not storage.is_remote(storage.absolute(path)):
                raise RequestError(
                    f"--{option} {path} is local, so Dataflow's workers cannot reach it. "
                    "Give a path on gs:// or s3://."
                )
    if given.job_name and not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", given.job_name):
        raise RequestError("--job_name takes a small letter, then those, digits and hyphens.")


def _job_name(settings: RunnerSettings) -> str:
    """The same for one output, since Dataflow runs one job of a name at a time."""
    if isinstance(settings, JobSettings):
        output = storage.absolute(settings.output)
        folder = _plain(posixpath.basename(output))[-32:]
        return _plain(f"scorebeam-{settings.command}-{folder}-{digest(output)[:10]}")
    return f"scorebeam-{settings.command}-{digest(settings.model_dump(mode='json'))[:10]}"


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())


def _not_about_options(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(("sdk_pipeline_options", "Create job", "JOB"))
