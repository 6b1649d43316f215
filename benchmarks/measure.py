"""What every suite shares: how to time a call or a command, and how to report a comparison."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

WORK = Path(__file__).parent / ".work"
"""Generated data and models, kept between runs."""


@dataclass(frozen=True)
class Comparison:
    case: str
    ours: float
    peers: dict[str, float]
    """Rates in `unit`, where more is faster. The ratio is against the fastest of them."""
    unit: str = "rows/s"
    target: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / max(self.peers.values())


@dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float
    peak_bytes: int


def best_seconds(call: Callable[[], object], repeats: int = 3, clock=time.perf_counter) -> float:
    """The fastest of several calls, after one that warms up."""
    call()
    times = []
    for _ in range(repeats):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def run_command(*command: object, env: dict[str, str] | None = None) -> Usage:
    """Runs a command in a process of its own, and reports what that process used."""
    arguments: Sequence[str] = [str(part) for part in command]
    WORK.mkdir(exist_ok=True)
    with open(WORK / "command.log", "w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | (env or {}))
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{log.read()[-3000:]}")
    return Usage(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
