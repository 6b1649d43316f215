"""Keeps a second run out of an output folder."""

import contextlib
import fcntl
import json
import os
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scorebeam.models import storage
from scorebeam.models.errors import LockedError, RequestError

LOCK = "_lock"


@dataclass(frozen=True)
class Claim:
    """Proof of holding a folder's lock, which any worker can check."""

    folder: str
    token: str

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            if json.loads(storage.read_bytes(f"{self.folder}/{LOCK}"))["token"] == self.token:
                return
        raise LockedError(f"This run no longer holds {self.folder}, so it has stopped.")


@contextlib.contextmanager
def lock_folder(folder: str) -> Iterator[Claim]:
    """The lock is the operating system's, so it dies with its process."""
    claim = Claim(folder, uuid.uuid4().hex)
    with _made_if_absent(folder), _held(f"{folder}/{LOCK}") as descriptor:
        owner = {"token": claim.token, "host": socket.gethostname(), "pid": os.getpid()}
        os.ftruncate(descriptor, 0)
        os.write(descriptor, json.dumps(owner).encode())
        yield claim


@contextlib.contextmanager
def _held(path: str) -> Iterator[int]:
    with open(path, "ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have deleted this file between our opening and locking it.
            is_ours = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise LockedError(
                f"Another run is writing {os.path.dirname(path)}. Wait for it to end, or stop it."
            )
        try:
            yield file.fileno()
        finally:
            storage.delete(path)


@contextlib.contextmanager
def _made_if_absent(folder: str) -> Iterator[None]:
    """A run that writes nothing leaves no folder behind."""
    made = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"The output folder {folder} cannot be made: {error.strerror}. Choose another."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
