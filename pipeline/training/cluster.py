"""A team on Dask. Each worker reads its own files and keeps their rows, as an actor."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from scorebeam.models.boosting.team import Work
from scorebeam.models.errors import RequestError, ScorebeamError, import_extra
from scorebeam.pipeline.training.inputs import Input
from scorebeam.pipeline.training.reading import Reader


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address)
    except (OSError, ValueError) as error:
        raise RequestError(
            f"No Dask scheduler answers at {address} ({error}). Check --scheduler."
        ) from None
    with client:
        if not client.nthreads():
            raise RequestError(f"The Dask cluster at {address} has no workers. Start some first.")
        yield client


class Cluster:
    def __init__(self, client: Any, rows: Input, reader: Reader) -> None:
        workers = sorted(client.nthreads().items())
        runs = rows.parts(reader.columns.types, len(workers))
        loading = [
            client.submit(reader.load, run, threads, workers=[address], actor=True, pure=False)
            for run, (address, threads) in zip(runs, workers, strict=False)
        ]
        self._actors = [future.result() for future in loading]
        self.rows = 0
        for actor in self._actors:
            [self.rows] = _results([actor.number_rows_from(self.rows)])

    def gather(self, work: Work, *arguments: Any) -> list[Any]:
        answers = _results([actor.gather(work, *arguments) for actor in self._actors])
        return [result for results in answers for result in results]

    def total(self, work: Work, *arguments: Any) -> Any:
        return sum(_results([actor.total(work, *arguments) for actor in self._actors]))


def _results(calls: Sequence[Any]) -> list[Any]:
    try:
        return [call.result() for call in calls]
    except OSError as error:
        raise ScorebeamError(
            f"A Dask worker was lost, and its rows with it ({error}). Train again."
        ) from error
