"""Expands files, folders and globs into the list of files to read."""

import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from scorebeam.models import storage
from scorebeam.models.errors import RequestError
from scorebeam.transforms.formats.base import InputFile, ReadOptions
from scorebeam.transforms.formats.detection import detect

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?\[]")


class Listing(NamedTuple):
    files: list[InputFile]
    skipped: list[str]
    """Markers, checksums, hidden and empty files."""


def find_inputs(
    paths: Sequence[str | os.PathLike[str]],
    options: ReadOptions,
    exclude: str | None = None,
    marker: str | None = None,
) -> Listing:
    """Each file once, in order of path. Nothing under `exclude` is listed."""
    found: dict[str, fs.FileInfo] = {}
    skipped = set()
    for path in map(storage.absolute, paths):
        root, matches = _expand(path)
        matches = {
            p: info for p, info in matches.items() if not exclude or not p.startswith(f"{exclude}/")
        }
        if not matches:
            raise RequestError(f"No files match {path}. Check the path, or wait for the input.")
        hidden = {
            p for p in matches if _is_hidden(p.removeprefix(root)) or os.path.basename(p) == marker
        }
        skipped |= hidden
        found |= {p: info for p, info in matches.items() if p not in hidden}
    ordered = list(_without_aliases(sorted(found)))
    files = []
    for path, kind in zip(
        ordered, storage.each(lambda p: detect(p, options), ordered), strict=True
    ):
        if kind is None:
            skipped.add(path)
        else:
            files.append(InputFile(path, found[path].size, found[path].mtime_ns or 0, *kind))
    return Listing(files, sorted(skipped - {file.path for file in files}))


def folder_of(path: str) -> str:
    """The deepest folder that holds everything which an input names."""
    path = storage.absolute(path)
    if _WILDCARD.search(path) and not storage.exists(path):
        return _WILDCARD.split(path)[0].rpartition("/")[0]
    return path.rpartition("/")[0] if storage.stat(path).is_file else path


def partition_columns(path: str) -> dict[str, str | None]:
    """The values that hive-style folders, such as day=2026-03-01, give to a file's rows."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _expand(path: str) -> tuple[str, dict[str, fs.FileInfo]]:
    """The part of the path that the user spelled out, and the files that it stands for."""
    if (info := storage.stat(path)).is_file:
        return path, {path: info}
    root = folder_of(path)
    pattern = path.removeprefix(root).strip("/").split("/") if root != path else []
    return root, _matching(root, pattern)


def _matching(folder: str, pattern: list[str]) -> dict[str, fs.FileInfo]:
    """As a shell matches, with `**` for any depth. A folder that matches gives all of its files."""
    if not pattern or pattern == ["**"]:
        return {f"{folder}/{name}": info for name, info in storage.list_files(folder).items()}
    matches: dict[str, fs.FileInfo] = {}
    for name, info in storage.list_entries(folder).items():
        path = f"{folder}/{name}"
        if pattern[0] == "**":
            matches |= {} if info.is_file else _matching(path, pattern)
        elif fnmatch.fnmatchcase(name, pattern[0]):
            if not info.is_file:
                matches |= _matching(path, pattern[1:])
            elif len(pattern) == 1:
                matches[path] = info
    return matches | _matching(folder, pattern[1:]) if pattern[0] == "**" else matches


def _is_hidden(relative: str) -> bool:
    return bool(re.search(r"/(\.|_(?![^/]*=[^/]*/))|\.crc$|_\$folder\$$", relative))


def _without_aliases(paths: list[str]) -> Iterable[str]:
    """A file that links give two names is read once, under the first."""
    by_target: dict[str, str] = {}
    for path in paths:
        by_target.setdefault(path if storage.is_remote(path) else os.path.realpath(path), path)
    return by_target.values()
