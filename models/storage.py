"""One way to reach files, whether local, on gs:// or on s3://."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from scorebeam.models.errors import RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENDPOINTS = {"gs": "STORAGE_EMULATOR_HOST", "s3": "AWS_ENDPOINT_URL"}


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    """The spelling of a path that means the same in every process."""
    path = os.fspath(path).removeprefix("file://")
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """The filesystem of an absolute path, and the path within it."""
    scheme, _, inner = path.partition("://") if is_remote(path) else ("", "", path)
    if scheme and "@" in inner.partition("/")[0]:
        raise RequestError(
            f"A {scheme}:// path holds credentials, which would reach the manifest and the log. "
            "Give them through the environment instead."
        )
    return _filesystem(scheme, os.environ.get(_ENDPOINTS.get(scheme, ""))), inner


@functools.cache
def _filesystem(scheme: str, endpoint: str | None) -> fs.FileSystem:
    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "s3":
        return fs.S3FileSystem(endpoint_override=endpoint)
    if scheme == "gs" and endpoint:
        url = urlsplit(endpoint)
        return fs.GcsFileSystem(anonymous=True, scheme=url.scheme, endpoint_override=url.netloc)
    if scheme == "gs":
        return fs.GcsFileSystem()
    raise RequestError(f"{scheme}:// is not supported. Use a local path, gs:// or s3://.")


def stat(path: str) -> fs.FileInfo:
    filesystem, inner = locate(path)
    return filesystem.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(stat(path).type != fs.FileType.NotFound)


def list_entries(folder: str, recursive: bool = False) -> dict[str, fs.FileInfo]:
    """What a folder holds, by relative path and in order. An absent folder holds nothing."""
    filesystem, inner = locate(folder)
    found = filesystem.get_file_info(fs.FileSelector(inner, True, recursive))
    return {f.path[len(inner) :].lstrip("/"): f for f in sorted(found, key=lambda f: f.path)}


def list_files(folder: str) -> dict[str, fs.FileInfo]:
    return {name: info for name, info in list_entries(folder, True).items() if info.is_file}


def open_file(path: str) -> pa.NativeFile:
    filesystem, inner = locate(path)
    return filesystem.open_input_file(inner)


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
