"""Arrow's filesystem for gs://, with Google's own client where Arrow's falls short."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from scorebeam.models.errors import RequestError
from scorebeam.models.ranged import ranged_file, store_error

_PATIENCE = timedelta(minutes=2)
_EPOCH = datetime.fromtimestamp(0, UTC)


class GcsFileSystem(fs.GcsFileSystem):
    def __init__(self, endpoint: str | None) -> None:
        url = urlsplit(endpoint or "")
        emulator = {"anonymous": True, "scheme": url.scheme, "endpoint_override": url.netloc}
        super().__init__(retry_time_limit=_PATIENCE, **(emulator if endpoint else {}))
        self._endpoint = endpoint

    def open_input_file(self, path: str) -> pa.NativeFile:
        """Arrow's file starts its download under the GIL, so threads would open files in turn."""
        with self.blob(path) as blob:
            blob.reload()  # Also pins the generation that is read.

        def fetch(count: int, start: int) -> bytes:
            span = {"start": start, "end": start + count - 1}
            with _as_os_errors(path):
                return bytes(blob.download_as_bytes(**span, raw_download=True, checksum=None))

        return ranged_file(blob.size, fetch)

    def get_file_info(self, wanted: Any) -> Any:
        """Arrow lists a subfolder only if it has a marker object, which most tools do not write."""
        if not isinstance(wanted, fs.FileSelector) or wanted.recursive:
            return super().get_file_info(wanted)
        bucket, _, prefix = f"{wanted.base_dir}/".partition("/")
        with contextlib.suppress(FileNotFoundError), _as_os_errors(wanted.base_dir):
            listing = self._client.list_blobs(bucket, prefix=prefix, delimiter="/")
            files = [_file_info(blob) for blob in listing if blob.name != prefix]
            folders = (f"{bucket}/{folder[:-1]}" for folder in listing.prefixes - {f"{prefix}/"})
            return files + [fs.FileInfo(folder, fs.FileType.Directory) for folder in folders]
        return []

    @contextlib.contextmanager
    def blob(self, path: str) -> Iterator[Any]:
        """The object as Google's client has it, with that client's errors turned into Python's."""
        bucket, _, name = path.partition("/")
        with _as_os_errors(path):
            yield self._client.bucket(bucket).blob(name)

    @property
    def _client(self) -> Any:
        return _client(self._endpoint, os.getpid())


def _file_info(blob: Any) -> fs.FileInfo:
    modified = (blob.updated - _EPOCH) // timedelta(microseconds=1) * 1000
    path = f"{blob.bucket.name}/{blob.name}"
    return fs.FileInfo(path, fs.FileType.File, mtime_ns=modified, size=blob.size)


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except GoogleAuthError as error:
        raise RequestError(f"gs://{path} needs Google Cloud credentials: {error}") from None
    except GoogleAPIError as error:
        raise store_error(f"gs://{path}", getattr(error, "code", None), error) from None


@functools.cache
def _client(endpoint: str | None, pid: int) -> Any:
    """One for each process, since a fork must not share its parent's connections."""
    from google.cloud.storage import Client

    return Client.create_anonymous_client() if endpoint else Client(project=None)
