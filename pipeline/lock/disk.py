"""A local folder's lock is the operating system's, so it dies with its process."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from scorebeam.models import storage
from scorebeam.models.errors import LockedError, RequestError
from scorebeam.pipeline.lock.claim import Claim, Holder


@contextlib.contextmanager
def lock_on_disk(folder: str) -> Iterator[Claim]:
    claim = Claim(folder)
    with _made_if_absent(folder), _held(claim.path) as descriptor:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, Holder(token=claim.token).encode())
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
