import logging
import uuid
from typing import NamedTuple

import pytest

from scorebeam.models import storage
from tests.cloud import servers
from tests.pipeline.conftest import command, out  # noqa: F401


class Store(NamedTuple):
    root: str
    traffic: servers.Traffic

    def put(self, name, file):
        storage.write_bytes(f"{self.root}/{name}", file.read_bytes())
        return f"{self.root}/{name}"


def serve(scheme, variable, make_server, monkeypatch):
    traffic = servers.Traffic()
    # Or else Google's client asks about the bucket in a thread that outlives the server.
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    with servers.running(make_server(traffic)) as endpoint:
        monkeypatch.setenv(variable, endpoint)
        yield Store(f"{scheme}://bucket/{uuid.uuid4().hex[:8]}", traffic)


@pytest.fixture
def s3(monkeypatch):
    import boto3

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    for store in serve("s3", "AWS_ENDPOINT_URL", servers.moto_server, monkeypatch):
        boto3.client("s3", endpoint_url=storage.endpoint("s3")).create_bucket(Bucket="bucket")
        yield store


@pytest.fixture
def gcs(monkeypatch):
    def emulator(traffic):
        return servers.gcs_emulator(traffic, "bucket")

    yield from serve("gs", "STORAGE_EMULATOR_HOST", emulator, monkeypatch)


@pytest.fixture
def strict_gcs(monkeypatch):
    yield from serve("gs", "STORAGE_EMULATOR_HOST", servers.strict_gcs, monkeypatch)
