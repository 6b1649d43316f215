"""The last step of a job, which runs inside it: prove the work complete, judge it, publish it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import DataError, RequestError
from scorebeam.pipeline.drift import Findings, Monitor
from scorebeam.pipeline.gates import Gate, little_drift
from scorebeam.pipeline.lock import Claim
from scorebeam.pipeline.report import REPORT
from scorebeam.transforms.folder import Committer, Manifest, OutputFolder
from scorebeam.transforms.formats.base import InputFile
from scorebeam.transforms.ledger import Tally
from scorebeam.transforms.staging import Receipt, Staging, prove_complete
from scorebeam.transforms.statistics.stored import STATISTICS


@dataclass(frozen=True, kw_only=True)
class JobCommitter(Committer):
    folder: OutputFolder
    claim: Claim
    job: str
    groups: Sequence[str]
    inputs: Sequence[InputFile]
    gates: Sequence[Gate]
    suffix: str
    facts: Mapping[str, Any]
    started: float
    monitor: Monitor | None = None

    @property
    def staging(self) -> Staging:
        return self.folder.staging()

    def check_may_write(self) -> None:
        self.claim.check()

    def commit(self, receipts: Sequence[Receipt]) -> Manifest:
        """Goes by the stored receipts, which include those of earlier attempts. Safe to repeat."""
        self.claim.check()
        self.folder.roll_forward()
        if manifest := self.folder.result_of(self.job):
            return manifest
        proven = prove_complete(self.groups, self.staging.receipts(self.groups))
        self._check_inputs_unchanged()
        total = Tally.total(receipt.tally for receipt in proven)
        findings = self.monitor.review(total) if self.monitor else None
        facts = figures_of(total, self.started) | (findings.for_manifest() if findings else {})
        facts |= self.facts
        self._judge(total, findings, facts)
        self.claim.check()
        return self.folder.publish(
            self.job, proven, self.suffix, facts, lambda manifest: _documents(manifest, findings)
        )

    def _judge(self, total: Tally, findings: Findings | None, facts: Mapping[str, Any]) -> None:
        """A failure is when the report is wanted most, so one is left with the staged work."""
        try:
            for gate in self.gates:
                gate(total)
            if findings:
                little_drift(findings)
        except DataError as error:
            counts = total.model_dump(include={"rows_read", "rows_written", "rows_rejected"})
            now = datetime.now(UTC).isoformat(timespec="seconds")
            path = f"{self.staging.folder}/{REPORT}"
            run = {"committed_at": now, **counts, **facts}
            storage.write_bytes(path, _page(run, findings, str(error)))
            failure = DataError(f"{error}\nThe run's report is {path}")
            failure.summary = {"report": path} | (findings.for_manifest() if findings else {})
            raise failure from None

    def _check_inputs_unchanged(self) -> None:
        found = storage.each(storage.stat, [file.path for file in self.inputs])
        for file, now in zip(self.inputs, found, strict=True):
            if (now.size, now.mtime_ns or 0) != (file.size, file.modified_ns):
                raise RequestError(
                    f"{file.path} changed during the run, so nothing was published.\nRun again "
                    "when it is complete; --require-marker waits for a sign of that."
                )


def figures_of(total: Tally, started: float) -> dict[str, Any]:
    """What a manifest tells of a run besides its row counts."""
    notable = {"counts", "examples", "unseen_categories"}
    rejects = {"rejects_by_column", "rejects_by_reason", "first_rejects"}
    return {
        **total.model_dump(mode="json", include=notable | rejects),
        "seconds": round(time.time() - started, 3),
        "worker_seconds": {step: spent / 1e6 for step, spent in total.microseconds.items()},
    }


def _documents(manifest: Manifest, findings: Findings | None) -> dict[str, bytes]:
    statistics = {STATISTICS: findings.statistics.to_json()} if findings else {}
    return {REPORT: _page(manifest, findings), **statistics}


def _page(run: Manifest, findings: Findings | None, failure: str | None = None) -> bytes:
    from scorebeam.pipeline.report.pages import run_page  # Only the committing process needs Jinja.

    return run_page(run, findings, failure)
