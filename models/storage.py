"""One way to reach files, whether local, on gs:// or on s3://."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from scorebeam.models.errors import RequestError
from scorebeam.models.ranged import ranged_file

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENDPOINTS = {"gs": "STORAGE_EMULATOR_HOST", "s3": "AWS_ENDPOINT_URL"}
_DISK = fs.LocalFileSystem()


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    """The spelling of a path that means the same in every process."""
    path = os.fspath(path).removeprefix("file://")
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path))
    if re.match(r"\w+://([^/]*@|[^/:]*:[^@]*@)", path):
        raise RequestError(
            f"A {path.partition(':')[0]}:// path holds credentials, which would reach the manifest "
            "and the log. Give them through the environment instead."
        )
    return f"{scheme_of(path)}://{path.partition('://')[2].rstrip('/')}"


def scheme_of(path: str) -> str:
    """Of a remote path."""
    scheme, _, inner = path.partition("://")
    if scheme not in _ENDPOINTS:
        raise RequestError(f"{scheme}:// is not supported. Use a local path, gs:// or s3://.")
    if not inner.partition("/")[0]:
        raise RequestError(f"{path} names no bucket. Write {scheme}://BUCKET/PATH.")
    return scheme


def endpoint(scheme: str) -> str | None:
    """The emulator, or other maker's store, that the environment names."""
    return os.environ.get(_ENDPOINTS[scheme]) or None


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """The filesystem of an absolute path, and the path within it."""
    if not is_remote(path):
        return _DISK, path
    scheme, inner = scheme_of(path), path.partition("://")[2]
    return _store(scheme, inner.partition("/")[0], endpoint(scheme)), inner


@functools.cache
def _store(scheme: str, bucket: str, endpoint: str | None) -> fs.FileSystem:
    if scheme == "gs":
        from scorebeam.models.gcs import GcsFileSystem

        return GcsFileSystem(endpoint)
    # Arrow does not follow a bucket to its region. A delayed open makes a small file one PUT.
    region = None if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(region=region, endpoint_override=endpoint, allow_delayed_open=True)


def stat(path: str) -> fs.FileInfo:
    filesystem, inner = locate(path)
    return filesystem.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(stat(path).type != fs.FileType.NotFound)


def list_entries(folder: str, recursive: bool = False) -> dict[str, fs.FileInfo]:
    """What a folder holds, by relative path and in order. An absent folder holds nothing."""
    filesystem, inner = locate(folder)
    found = filesystem.get_file_info(fs.FileSelector(inner, True, recursive))
    if folder.startswith("s3://"):
        found = list(map(_to_the_second, found))
    return {f.path[len(inner) :].lstrip("/"): f for f in sorted(found, key=lambda f: f.path)}


def _to_the_second(info: fs.FileInfo) -> fs.FileInfo:
    """S3's API lists times to the millisecond, but `stat` gets them to the second."""
    if not info.is_file:
        return info
    return fs.FileInfo(
        info.path, info.type, mtime_ns=info.mtime_ns // 10**9 * 10**9, size=info.size
    )


def list_files(folder: str) -> dict[str, fs.FileInfo]:
    return {name: info for name, info in list_entries(folder, True).items() if info.is_file}


def open_file(path: str) -> pa.NativeFile:
    filesystem, inner = locate(path)
    file = filesystem.open_input_file(inner)
    return ranged_file(file.size(), file.read_at) if path.startswith("s3://") else file


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return bytes(file.read())


def write_bytes(path: str, *pieces: bytes | pa.Buffer) -> None:
    """Writes a file that appears whole or not at all."""
    filesystem, inner = locate(path)
    if is_remote(path):  # An object appears only when its upload completes.
        with filesystem.open_output_stream(inner, compression=None) as stream:
            stream.writelines(pieces)
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{name}.{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "wb") as file:
            file.writelines(pieces)
        os.replace(partial, path)
    finally:
        delete(partial)


def copy(source: str, target: str) -> None:
    """Within one store, which does the copying itself."""
    filesystem, inner = locate(source)
    filesystem.copy_file(inner, locate(target)[1])


def move(source: str, target: str) -> None:
    filesystem, inner = locate(source)
    if not is_remote(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
    filesystem.move(inner, locate(target)[1])


def delete(path: str) -> None:
    filesystem, inner = locate(path)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_file(inner)


def delete_folder(path: str) -> None:
    filesystem, inner = locate(path)
    if exists(path):  # On gs://, deleting an absent folder raises a plain OSError.
        with contextlib.suppress(FileNotFoundError):
            filesystem.delete_dir(inner)


def concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Maps in threads, so that thousands of small requests overlap their waiting."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, items))


def each(function: Callable[[str], Result], paths: Sequence[str]) -> list[Result]:
    """Maps over files: in threads on a store, in turn on a disk, where threads only contend."""
    if any(map(is_remote, paths)):
        return concurrently(function, paths)
    return [function(path) for path in paths]
