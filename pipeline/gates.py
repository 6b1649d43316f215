"""What the data has to satisfy before a result is published. Each raises DataError."""

from collections.abc import Callable, Collection

from scorebeam.models.errors import DataError, listed
from scorebeam.pipeline.drift import Findings
from scorebeam.pipeline.settings import JobSettings
from scorebeam.transforms.ledger import Tally

Gate = Callable[[Tally], None]

_DRIFTS_NAMED = 20


def enough_rows(settings: JobSettings, total: Tally) -> None:
    if total.rows_read < settings.min_rows:
        raise DataError(
            f"The input has {total.rows_read:,} rows, and --min-rows is {settings.min_rows:,}, so "
            "nothing was published.\nWait for the rest of the input, or lower --min-rows."
        )


def few_rejects(settings: JobSettings, rejects_glob: str, total: Tally) -> None:
    if total.rows_rejected > settings.allowed_rejects(total.rows_read):
        lines = [
            *map(str, total.first_rejects),
            f"{total.rows_rejected:,} of {total.rows_read:,} rows were rejected, so nothing was "
            f"published. They are listed in {rejects_glob}.",
            "Fix the input, or allow some bad rows with --max-rejects; finished work is kept.",
        ]
        raise DataError("\n".join(lines))


def features_were_seen(watched: Collection[str], total: Tally) -> None:
    if absent := sorted(set(watched) - total.seen_features):
        raise DataError(
            f"No row has the feature {listed(absent)}, so nothing was published. It may have been "
            f"renamed upstream.\nName the new one with --bind {absent[0]}=COLUMN, or score without "
            f"it with --allow-missing {absent[0]}."
        )


def little_drift(findings: Findings) -> None:
    limit, baseline = findings.max_drift, findings.baseline
    if baseline and limit and (moved := findings.moved(limit)):
        unnamed = len(moved) - _DRIFTS_NAMED
        lines = [
            f"The data has moved from {baseline.path} by more than --max-drift {limit:g}, so "
            "nothing was published.",
            *(f"  {drift}." for drift in moved[:_DRIFTS_NAMED]),
            *([f"  So did {unnamed:,} more columns."] if unnamed > 0 else []),
            "Fix the input or, if the change is real, run again with a higher --max-drift or "
            "none; finished work is kept.",
        ]
        raise DataError("\n".join(lines))
