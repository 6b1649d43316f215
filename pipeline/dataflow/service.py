"""Asks Dataflow's API about jobs. Google's clients are imported only once there is a question."""

import contextlib
import functools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from scorebeam.models.errors import ScorebeamError

_ENDED = {"DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED"}
_PATIENCE_SECONDS = 300


class DataflowJob(BaseModel, frozen=True):
    project: str
    region: str
    name: str
    id: str | None = None
    """Unknown until the job is submitted."""

    @property
    def cancel_command(self) -> str:
        where = f"--project={self.project}", f"--region={self.region}"
        return shlex.join(["gcloud", "dataflow", "jobs", "cancel", str(self.id), *where])


class Service:
    """The endpoint and credentials come from this run's options, never from a lock file."""

    def __init__(self, beam_options: Sequence[str]) -> None:
        self._beam_options = list(beam_options)

    def ending(self, job: DataflowJob) -> str | None:
        """The state in which a submitted job ended, such as DONE, or None while it has not."""
        from google.api_core.exceptions import NotFound

        with self._asking("JobsV1Beta3Client", job) as (client, request, patience):
            try:
                found = client.get_job({**request, "job_id": job.id}, **patience)
            except NotFound:  # Dataflow forgets jobs some weeks after their end.
                return "UNKNOWN"
        state: str = found.current_state.name.removeprefix("JOB_STATE_")
        return state if state in _ENDED else None

    def running(self, job: DataflowJob) -> DataflowJob | None:
        """The job, with its ID, unless it has ended or never began."""
        if job.id:
            return None if self.ending(job) else job
        with self._asking("JobsV1Beta3Client", job) as (client, request, patience):
            active = client.list_jobs({**request, "filter": "ACTIVE"}, **patience)
            ids = [found.id for found in active if found.name == job.name]
        return job.model_copy(update={"id": ids[0]}) if ids else None

    def errors(self, job: DataflowJob) -> list[str]:
        with self._asking("MessagesV1Beta3Client", job) as (client, request, patience):
            request |= {"job_id": job.id, "minimum_importance": "JOB_MESSAGE_ERROR"}
            return [found.message_text for found in client.list_job_messages(request, **patience)]

    @contextlib.contextmanager
    def _asking(self, kind: str, job: DataflowJob) -> Iterator[tuple[Any, dict[str, Any], Any]]:
        from google.api_core.exceptions import GoogleAPIError
        from google.api_core.retry import Retry
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import dataflow_v1beta3

        try:
            with getattr(dataflow_v1beta3, kind)(**self._connection) as client:
                request = {"project_id": job.project, "location": job.region}
                yield client, request, {"retry": Retry(timeout=_PATIENCE_SECONDS), "timeout": 60}
        except (GoogleAPIError, GoogleAuthError) as error:
            raise ScorebeamError(
                f"Dataflow did not say what became of the job {job.name}, which may be running: "
                f"{error}\nRun again with the right to view jobs in the project {job.project}."
            ) from None

    @functools.cached_property
    def _connection(self) -> dict[str, Any]:
        from apache_beam.options.pipeline_options import GoogleCloudOptions

        options = GoogleCloudOptions(self._beam_options)
        return {
            "credentials": _credentials(options),
            "client_options": {"api_endpoint": options.dataflow_endpoint},
            "transport": "rest",
        }


def _credentials(options: Any) -> Any:
    """As Beam chooses them, except that it would go on anonymously if it found none."""
    from google.auth import credentials, default, impersonated_credentials

    if options.no_auth:
        return credentials.AnonymousCredentials()
    own = default(options.gcp_oauth_scopes)[0]
    if not options.impersonate_service_account:
        return own
    *delegates, target = options.impersonate_service_account.split(",")
    return impersonated_credentials.Credentials(own, target, options.gcp_oauth_scopes, delegates)
