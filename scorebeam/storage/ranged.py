"""Reads an object in a store by ranges, as a file."""

import io
import os
from collections.abc import Callable

import pyarrow as pa

_MAX_READ_AHEAD = 8 * 2**20


def ranged_file(size: int, fetch: Callable[[range], bytes]) -> pa.NativeFile:
    return pa.PythonFile(_RangedFile(size, fetch), mode="r")


class _RangedFile(io.RawIOBase):
    """Reads ahead as far as it has come without a jump, since decompressors ask for little."""

    def __init__(self, size: int, fetch: Callable[[range], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._position = self._run_start = 0
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._position = self._run_start = position
            self._ahead = memoryview(b"")
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > (held := len(self._ahead)):
            ahead = min(self._position - self._run_start, _MAX_READ_AHEAD)
            stop = self._position + min(max(size, held + ahead), left)
            more = self._fetch(range(self._position + held, stop))
            if not held and len(more) == size:  # To copy a row group would hold Python's lock.
                self._position += size
                return more
            self._ahead = memoryview(bytes(self._ahead) + more)
        data, self._ahead = bytes(self._ahead[:size]), self._ahead[size:]
        self._position += len(data)
        return data
