"""What every suite shares: how to time a call or a command, and how to report a comparison."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

WORK = Path(__file__).parent / ".work"
"""Generated data and models, kept between runs."""

# A child starts from its parent's peak memory, so a small process stands between it and this one.
_METER = """
import os, sys, time
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print([time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024])
sys.exit(status != 0)
"""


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
    """The fastest of several calls. The first may only have warmed things up."""
    times = []
    for _ in range(1 + repeats):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def run_command(*command: object) -> Usage:
    """Runs a command in a process of its own, and reports what that process used."""
    arguments = [sys.executable, "-S", "-c", _METER, *map(str, command)]
    run = subprocess.run(arguments, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{run.stderr[-3000:]}")
    return Usage(*json.loads(run.stdout.splitlines()[-1]))
