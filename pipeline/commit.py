"""The last step of a job, which runs inside it: prove the work complete, judge it, publish it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError
from scorebeam.pipeline.gates import Gate
from scorebeam.pipeline.lock import Claim
from scorebeam.transforms.folder import Committer, Manifest, OutputFolder
from scorebeam.transforms.formats.base import InputFile
from scorebeam.transforms.ledger import Tally
from scorebeam.transforms.staging import Receipt, Staging, prove_complete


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
        for gate in self.gates:
            gate(total)
        self.claim.check()
        return self.folder.publish(
            self.job, proven, self.suffix, {**self._figures(total), **self.facts}
        )

    def _check_inputs_unchanged(self) -> None:
        found = storage.each(storage.stat, [file.path for file in self.inputs])
        for file, now in zip(self.inputs, found, strict=True):
            if (now.size, now.mtime_ns or 0) != (file.size, file.modified_ns):
                raise RequestError(
                    f"{file.path} changed during the run, so nothing was published.\nRun again "
                    "when it is complete; --require-marker waits for a sign of that."
                )

    def _figures(self, total: Tally) -> dict[str, Any]:
        return {
            **total.model_dump(
                mode="json",
                include={
                    "counts",
                    "examples",
                    "rejects_by_column",
                    "first_rejects",
                    "unseen_categories",
                },
            ),
            "seconds": round(time.time() - self.started, 3),
            "worker_seconds": {step: spent / 1e6 for step, spent in total.microseconds.items()},
        }
