"""Runs plain local jobs in a child process, which starts in half the time that the caller's would.

The child may trim Beam's imports and tune its allocators, as the command does. It is kept for the
next job, and ends with the caller. `serving` is its side of the connection.
"""

import atexit
import contextlib
import functools
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import Any, NamedTuple, TypeVar

from scorebeam.errors import ScorebeamError
from scorebeam.pipeline.settings.jobs import RunnerSettings

Chosen = TypeVar("Chosen", bound=RunnerSettings)

# A caller that has imported one of these has paid for it, or may have set it up for the job.
_LIBRARIES = {"apache_beam", "keras", "scorebeam.storage", "tensorflow"}
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C does.
sys.path[:] = sys.argv[2:]
from scorebeam.pipeline.api.serving import serve
serve(int(sys.argv[1]))
"""

_idle: list["_Child"] = []


def run(job: Callable[[Chosen], dict[str, Any]], settings: Chosen) -> dict[str, Any]:
    """Gives `job(settings)`, from a child unless the job could depend on this process."""
    has_python = os.path.basename(sys.executable or "").startswith("python")
    if not has_python or _LIBRARIES & sys.modules.keys() or not _is_self_contained(settings):
        return job(settings)
    child = _take_child(_Inheritance.now())
    try:
        outcome = child.ask(job, settings)
    except BaseException:  # Every file is written whole or not at all, so there is nothing to undo.
        child.process.kill()
        child.close()
        raise
    _idle.append(child)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _is_self_contained(settings: RunnerSettings) -> bool:
    """A colon marks a store, a table, a registry or a module, and a pickle can name any class."""
    values = vars(settings)
    if settings.runner != "DirectRunner" or settings.beam_options:
        return False
    if any(own.get("trust_pickle") for own in [values, *values.get("per_model", {}).values()]):
        return False
    return all(
        isinstance(path, str) and ":" not in path and not path.startswith(("/dev/", "/proc/"))
        for path in settings.paths()
    )


class _Inheritance(NamedTuple):
    """What a child takes from its parent once, and so has to be replaced for."""

    folder: tuple[int, int]
    """The current one, by its device and inode, since a name can pass to another."""
    environment: dict[str, str]
    import_path: list[str]
    user: int
    umask: int

    @classmethod
    def now(cls) -> "_Inheritance":
        os.umask(umask := os.umask(0o077))  # It can be read only by setting it.
        here, import_path = os.stat("."), list(map(str, sys.path))
        return cls((here.st_dev, here.st_ino), dict(os.environ), import_path, os.geteuid(), umask)


class _Child:
    def __init__(self, inheritance: _Inheritance) -> None:
        self.inheritance = inheritance
        self.connection, theirs = Pipe()
        with theirs:
            arguments = str(theirs.fileno()), *inheritance.import_path
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inheritance.environment,
            )

    def ask(self, job: Callable[..., Any], settings: RunnerSettings) -> dict[str, Any] | Exception:
        """Meanwhile, the job's logs and warnings go to this process's handlers and filters."""
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        levels = {each.name: each.level for each in loggers if isinstance(each, logging.Logger)}
        try:
            self.connection.send((job, settings, levels, tempfile.tempdir))
            while not isinstance(message := self.connection.recv(), dict | Exception):
                if not isinstance(message, logging.LogRecord):
                    warnings.warn_explicit(*message)
                elif (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
        except (EOFError, ConnectionError):
            raise ScorebeamError(
                f"The job's process ended with code {self.process.wait()}; -9 usually means too "
                "little memory. Finished work is kept: call again to resume."
            ) from None
        return message

    def close(self) -> None:
        with self.connection, contextlib.suppress(ConnectionError):
            self.connection.send(None)  # A fork of this process may be holding the pipe open.
        self.process.wait()


def _take_child(inheritance: _Inheritance) -> _Child:
    """Threads that call at once get a child each."""
    _clear_up_later()
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            return _Child(inheritance)
        if child.inheritance == inheritance and child.process.poll() is None:
            return child
        child.close()


@functools.cache
def _clear_up_later() -> None:
    atexit.register(_close_idle)
    os.register_at_fork(after_in_child=_idle.clear)


def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
