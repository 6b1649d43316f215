"""The program of the process that `child` starts: it runs one job at a time for its parent."""

import contextlib
import gc
import logging
import os
import pickle
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from scorebeam.errors import ScorebeamError
from scorebeam.pipeline.lifecycle import startup

_IDLE_SECONDS = 0.5


def serve(descriptor: int) -> None:
    startup.tune_process()
    parent = _Parent(Connection(descriptor))
    logging.root.addHandler(QueueHandler(parent))  # type: ignore[arg-type]
    warnings.showwarning = parent.warn  # type: ignore[assignment]
    for job, settings, levels, tempdir in iter(parent.next_request, None):
        tempfile.tempdir = tempdir
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        parent.put_nowait(_outcome(job, settings))
    gc.freeze()


def _outcome(job: Callable[[Any], Any], settings: Any) -> Any:
    try:
        return job(settings)
    except ScorebeamError as error:
        return error
    except Exception as error:
        error.add_note(f"In the job's process:\n{traceback.format_exc()}")
        with contextlib.suppress(Exception):  # Not every library's errors can be pickled.
            return pickle.loads(pickle.dumps(error))
        return RuntimeError(error.__notes__[-1])


def _give_back_memory() -> None:
    import pyarrow

    gc.collect()
    pyarrow.default_memory_pool().release_unused()


class _Parent:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.RLock()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def next_request(self) -> Any:
        """None when the parent is done. A script that ends at once need not wait for tidying."""
        try:
            return self._requests.get(timeout=_IDLE_SECONDS)
        except Empty:
            _give_back_memory()
            return self._requests.get()

    def put_nowait(self, message: object) -> None:
        """Named as a `QueueHandler` expects."""
        with self._sending:
            self._connection.send(message)

    def warn(self, message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
        self.put_nowait((str(message), category, filename, lineno))

    def _listen(self) -> None:
        try:
            while request := self._connection.recv():
                self._requests.put(request)
        except (EOFError, ConnectionError):  # The parent was killed, so nobody wants the result.
            os._exit(1)
        self._requests.put(None)
