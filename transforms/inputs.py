"""Expands files, folders and globs into the list of files to read."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Sequence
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


def _matching(root: str, pattern: list[str]) -> dict[str, fs.FileInfo]:
    """As a shell matches, with `**` for any depth. A folder that matches gives all of its files."""
    folders, matches = [root], {}
    while pattern and pattern[0] != "**":  # A level at a time, so that no other folder is listed.
        entries = _listings(folders, storage.list_entries).items()
        found = {p: info for p, info in entries if fnmatch.fnmatchcase(info.base_name, pattern[0])}
        folders, pattern = [path for path, info in found.items() if not info.is_file], pattern[1:]
        matches = {} if pattern else {path: info for path, info in found.items() if info.is_file}
    depth = folders[0].count("/") + 1 if folders else 0
    below = _listings(folders, storage.list_files).items()
    return matches | {p: info for p, info in below if _starts_with(p.split("/")[depth:], pattern)}


def _listings(
    folders: list[str], list_one: Callable[[str], dict[str, fs.FileInfo]]
) -> dict[str, fs.FileInfo]:
    listings = zip(folders, storage.each(list_one, folders), strict=True)
    return {f"{folder}/{name}": info for folder, found in listings for name, info in found.items()}


def _starts_with(names: list[str], pattern: list[str]) -> bool:
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _starts_with(names, pattern[1:]) or _starts_with(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _starts_with(names[1:], pattern[1:])


def _is_hidden(relative: str) -> bool:
    return bool(re.search(r"/(\.|_(?![^/]*=[^/]*/))|\.crc$|_\$folder\$$", relative))


def _without_aliases(paths: list[str]) -> Iterable[str]:
    """A file that links give two names is read once, under the first."""
    by_target: dict[str, str] = {}
    for path in paths:
        by_target.setdefault(path if storage.is_remote(path) else os.path.realpath(path), path)
    return by_target.values()
