"""Files on a worker's own disk, which are private and do not outlast the process."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa

from scorebeam.transforms.joining.keys import Key
from scorebeam.transforms.joining.spill import Side, SpillRange, encode_buckets

# It waits for the end of its input, which comes however this process ends, even by SIGKILL.
_DELETER = """
import shutil, sys
for folder in sys.stdin.buffer.read().split(bytes(1))[:-1]:
    shutil.rmtree(folder, ignore_errors=True)
"""
_DEAF_TO_SIGNALS = ["/bin/sh", "-c", "trap '' HUP INT TERM; exec \"$@\"", "sh"]


@contextlib.contextmanager
def divided(
    batches: Iterable[pa.RecordBatch], key: Key, buckets: int, level: int, folder: str | None
) -> Iterator[list[Side]]:
    """The rows by bucket, in a file that has no name, so no later run can take it for sound."""
    sides: list[Side] = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for batch in batches:
            sides = sides or [Side(batch.schema, []) for _ in range(buckets)]
            for side, data in zip(sides, encode_buckets(batch, key, buckets, level), strict=True):
                if len(data):
                    place = SpillRange(file.fileno(), side.schema, file.tell(), len(data))
                    side.ranges.append(place)
                    file.write(data)
        file.flush()
        yield sides


def delete_at_exit(folder: str) -> None:
    """Of a local folder. A library cannot have the signal handlers, so a child process does it."""
    os.write(_deleter(os.getpid()).stdin.fileno(), os.fsencode(folder) + b"\0")  # type: ignore[union-attr]


@functools.cache
def _deleter(pid: int) -> "subprocess.Popen[bytes]":
    command = [*_DEAF_TO_SIGNALS, sys.executable, "-I", "-S", "-c", _DELETER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
