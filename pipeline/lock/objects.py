"""One object that changes only if it is as last seen. `pyarrow.fs` cannot ask a store for that."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError, import_extra


class ChangedError(Exception):
    """Someone else wrote or deleted the object first."""


class GuardedObject(ABC):
    """Raises FileNotFoundError where the object is absent, and OSError if the store fails."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._bucket, _, self._key = path.partition("://")[2].partition("/")

    @abstractmethod
    def version(self) -> Any:
        """Take this before reading, so that a write in between can only make it too old."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def write(self, content: bytes, version: Any) -> None:
        """With a version of None, the object must not exist."""

    @abstractmethod
    def delete(self, version: Any) -> None: ...

    def _failure(self, status: int | None, error: Exception) -> Exception:
        if status in (409, 412):
            return ChangedError()
        if status == 404:
            return FileNotFoundError(self.path)
        return OSError(f"{self.path} cannot be reached: {error}")


def guarded(path: str) -> GuardedObject:
    scheme = storage.scheme_of(path)
    return {"gs": _GcsObject, "s3": _S3Object}[scheme](path)


class _GcsObject(GuardedObject):
    def version(self) -> Any:
        with self._blob() as blob:
            blob.reload()
            return blob.generation

    def read(self) -> bytes:
        with self._blob() as blob:
            return bytes(blob.download_as_bytes(checksum=None))

    def write(self, content: bytes, version: Any) -> None:
        with self._blob() as blob:
            blob.upload_from_string(content, if_generation_match=version or 0)

    def delete(self, version: Any) -> None:
        with self._blob() as blob:
            blob.delete(if_generation_match=version)

    @contextlib.contextmanager
    def _blob(self) -> Iterator[Any]:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        try:
            client = _gcs_client(storage.endpoint("gs"), os.getpid())
            yield client.bucket(self._bucket).blob(self._key)
        except GoogleAuthError as error:
            raise RequestError(f"{self.path} needs Google Cloud credentials: {error}") from None
        except GoogleAPIError as error:
            raise self._failure(getattr(error, "code", None), error) from None


class _S3Object(GuardedObject):
    def version(self) -> Any:
        return self._call("head_object")["ETag"]

    def read(self) -> bytes:
        return bytes(self._call("get_object")["Body"].read())

    def write(self, content: bytes, version: Any) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        self._call("put_object", Body=content, **condition)

    def delete(self, version: Any) -> None:
        self._call("delete_object", IfMatch=version)

    def _call(self, method: str, **arguments: Any) -> Any:
        client = _s3_client(storage.endpoint("s3"), os.getpid())
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        try:
            return getattr(client, method)(Bucket=self._bucket, Key=self._key, **arguments)
        except NoCredentialsError as error:
            raise RequestError(f"{self.path} needs AWS credentials: {error}.") from None
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise self._failure(status, error) from None
        except BotoCoreError as error:
            raise self._failure(None, error) from None


# Cached by pid, since a forked process must not share its parent's connections.
@functools.cache
def _gcs_client(endpoint: str | None, pid: int) -> Any:
    from google.cloud.storage import Client

    return Client.create_anonymous_client() if endpoint else Client(project=None)


@functools.cache
def _s3_client(endpoint: str | None, pid: int) -> Any:
    boto3 = import_extra("boto3", "s3", "An output on s3://")
    return boto3.Session().client("s3", endpoint_url=endpoint)
