"""One object that changes only if it is as last seen. `pyarrow.fs` cannot ask a store for that."""

import functools
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError, import_extra
from scorebeam.models.ranged import store_error


class GuardedObject(ABC):
    """Raises FileExistsError if someone else wrote first, and FileNotFoundError if it is gone."""

    def __init__(self, path: str) -> None:
        self.path = path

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

    def _blob(self) -> AbstractContextManager[Any]:
        filesystem, inner = storage.locate(self.path)
        blob: AbstractContextManager[Any] = filesystem.blob(inner)
        return blob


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

        bucket, _, key = self.path.removeprefix("s3://").partition("/")
        try:
            return getattr(client, method)(Bucket=bucket, Key=key, **arguments)
        except NoCredentialsError as error:
            raise RequestError(f"{self.path} needs AWS credentials: {error}.") from None
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise store_error(self.path, status, error) from None
        except BotoCoreError as error:
            raise store_error(self.path, None, error) from None


@functools.cache
def _s3_client(endpoint: str | None, pid: int) -> Any:
    """One for each process, since a fork must not share its parent's connections."""
    boto3 = import_extra("boto3", "s3", "An output on s3://")
    return boto3.Session().client("s3", endpoint_url=endpoint)
