"""What a lock file says, and the proof of holding it."""

import contextlib
import os
import socket
import uuid
from dataclasses import dataclass, field

from pydantic import BaseModel, Field, ValidationError

from scorebeam.models import storage
from scorebeam.models.errors import LockedError
from scorebeam.pipeline.dataflow.service import DataflowJob

LOCK = "_lock"


class Holder(BaseModel):
    token: str
    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid, gt=0, lt=2**31)
    processes: str | None = None
    """The space in which the pid counts. Containers can share a host name without sharing that."""
    expires: float = 0
    """The end of the lease on a store, in seconds since the epoch."""
    job: DataflowJob | None = None

    @classmethod
    def parse(cls, content: bytes) -> "Holder | None":
        with contextlib.suppress(ValidationError):
            return cls.model_validate_json(content)
        return None

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


@dataclass(frozen=True)
class Claim:
    """Proof of holding a folder's lock, which any worker can check."""

    folder: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def path(self) -> str:
        return f"{self.folder}/{LOCK}"

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (holder := Holder.parse(self._content())) and holder.token == self.token:
                return
        raise self.lost()

    def hand_to(self, job: DataflowJob | None) -> None:
        """On a store, keeps the lock while the job lives, whatever becomes of this process."""

    def release(self) -> None:
        storage.delete(self.path)

    def lost(self) -> LockedError:
        return LockedError(f"This run no longer holds {self.folder}, so it has stopped.")

    def _content(self) -> bytes:
        return storage.read_bytes(self.path)
