"""An output folder: what it holds, and the commit that swaps one whole result for another."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from scorebeam.models import storage
from scorebeam.models.errors import RequestError, ScorebeamError, listed
from scorebeam.transforms.ledger import Tally
from scorebeam.transforms.staging import Receipt, Staging

FORMAT_VERSION = 1
MANIFEST, SUCCESS, STAGING = "_manifest.json", "_SUCCESS", "_staging"
_JOURNAL = f"{STAGING}/journal"
# A commit deletes only what an earlier manifest lists, and only names that it could have made.
_OWN_NAME = re.compile(r"(_rejects/)?part-[\w-]+\.\w+|_[a-z]+\.\w+")

Manifest = dict[str, Any]


@dataclass(frozen=True)
class OutputFolder:
    path: str

    def staging(self, resumable: bool = True) -> Staging:
        return Staging(f"{self.path}/{STAGING}", resumable)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """One of the folder's own documents, or None if it is absent."""
        path = f"{self.path}/{name}"
        try:
            document = json.loads(storage.read_bytes(path))
            version = int(document["format_version"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (KeyError, TypeError, ValueError):
            raise RequestError(
                f"{path} is damaged, or is not scorebeam's. Move it away, or choose another folder."
            ) from None
        if version > FORMAT_VERSION:
            raise RequestError(f"{path} was written by a later scorebeam. Upgrade to read it.")
        return dict(document)

    def write_json(self, name: str, document: Mapping[str, Any]) -> None:
        versioned = {"format_version": FORMAT_VERSION, **document}
        storage.write_bytes(f"{self.path}/{name}", _as_json(versioned))

    def manifest(self) -> Manifest | None:
        return self.read_json(MANIFEST)

    def holds(self, manifest: Manifest) -> bool:
        """Whether the result that the manifest describes is here, whole."""
        files = storage.list_entries(self.path)
        sizes = {name: info.size for name, info in files.items()}
        return SUCCESS in files and all(
            sizes.get(p["path"]) == p["bytes"] for p in manifest["parts"]
        )

    def result_of(self, job: str) -> Manifest | None:
        manifest = self.manifest()
        return manifest if manifest and manifest["job"] == job and self.holds(manifest) else None

    def check_free(self, job: str, overwrite: bool, remedy: str) -> Manifest | None:
        """This job's manifest if it is done. Refuses a folder that holds anything else."""
        if storage.stat(self.path).is_file:
            raise RequestError(f"{self.path} is a file. Name a folder for the output.")
        manifest = self.manifest()
        if manifest and manifest["job"] == job:
            return self.result_of(job)
        if overwrite:
            return None
        if manifest:
            raise RequestError(
                f"{self.path} holds the result of another job: its inputs, model or settings "
                f"differ.\nChoose another folder, or replace that result with {remedy}."
            )
        entries = storage.list_entries(self.path)
        if others := [name for name in entries if name == SUCCESS or name[0] not in "._"]:
            raise RequestError(
                f"{self.path} holds other files ({listed(others, 3)}), which readers would take "
                f"for part of the result.\nChoose another folder, or keep them with {remedy}."
            )
        return None

    def publish(
        self,
        job: str,
        receipts: Sequence[Receipt],
        suffix: str,
        facts: Mapping[str, Any],
        documents: Callable[[Manifest], Mapping[str, bytes]] = lambda manifest: {},
    ) -> Manifest:
        """Publishes staged parts. `facts` join the manifest, and `documents` stand beside it."""
        total = Tally.total(receipt.tally for receipt in receipts)
        if total.rows_read != total.rows_written + total.rows_rejected:
            raise ScorebeamError(
                f"{total.rows_read:,} rows were read, but {total.rows_written:,} written and "
                f"{total.rows_rejected:,} rejected, so nothing was published."
            )
        # An empty part is kept only where it alone can show readers the columns.
        filled = [receipt for receipt in receipts if receipt.tally.rows_written] or receipts[:1]
        parts = {f"part-{n:05}-{job[:8]}.{suffix}": receipt for n, receipt in enumerate(filled)}
        rejecting = [receipt for receipt in receipts if receipt.tally.rows_rejected]
        rejects = {f"_rejects/part-{n:05}-{job[:8]}.jsonl": r for n, r in enumerate(rejecting)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "job": job,
            "committed_at": datetime.now(UTC).isoformat(timespec="seconds"),
            **total.model_dump(include={"rows_read", "rows_written", "rows_rejected"}),
            **facts,
            "parts": [
                {"path": name, "rows": receipt.tally.rows_written, "bytes": receipt.size}
                for name, receipt in parts.items()
            ],
        }
        beside = documents(manifest)
        manifest["other_files"] = [*rejects, *beside]
        moves = {name: f"{receipt.name}.part" for name, receipt in parts.items()}
        moves |= {name: f"{receipt.name}.rejects" for name, receipt in rejects.items()}
        for index, (name, data) in enumerate(beside.items()):
            moves[name] = f"{index}.document"
            storage.write_bytes(f"{self.path}/{STAGING}/{moves[name]}", data)
        staged = storage.list_entries(f"{self.path}/{STAGING}")
        if lost := [name for name in moves.values() if name not in staged]:
            raise ScorebeamError(
                f"The staged files {listed(lost, 3)} are gone, so nothing was published. Run the "
                "job again, and check that every worker sees the same output folder."
            )
        removals = [name for name in _files_of(self.manifest()) if name not in moves]
        self.write_json(_JOURNAL, {"moves": moves, "removals": removals, "manifest": manifest})
        self.roll_forward()
        if not self.holds(manifest):
            raise ScorebeamError(f"Parts vanished from {self.path} as it was committed. Run again.")
        return dict(json.loads(_as_json(manifest)))

    def roll_forward(self) -> None:
        """Carries out the journal, if there is one. Every step can safely be taken twice."""
        if not (journal := self.read_json(_JOURNAL)):
            return
        storage.delete(f"{self.path}/{SUCCESS}")
        storage.each(storage.delete, [f"{self.path}/{name}" for name in journal["removals"]])
        staged = storage.list_entries(f"{self.path}/{STAGING}")
        sources = {
            f"{self.path}/{name}": f"{self.path}/{STAGING}/{source}"
            for name, source in journal["moves"].items()
            if source in staged
        }
        # A store has no rename, and deletes the whole staging folder faster than file by file.
        place = storage.copy if storage.is_remote(self.path) else storage.move
        storage.each(lambda target: place(sources[target], target), list(sources))
        storage.write_bytes(f"{self.path}/{MANIFEST}", _as_json(journal["manifest"]))
        if journal["moves"].keys() <= storage.list_files(self.path).keys():
            storage.write_bytes(f"{self.path}/{SUCCESS}", b"")
        storage.delete(f"{self.path}/{_JOURNAL}")
        storage.delete_folder(f"{self.path}/{STAGING}")


class Committer(ABC):
    """Decides where parts are staged, and what becomes of them once all are."""

    @property
    @abstractmethod
    def staging(self) -> Staging: ...

    @abstractmethod
    def check_may_write(self) -> None: ...

    @abstractmethod
    def commit(self, receipts: Sequence[Receipt]) -> Manifest: ...


def _files_of(manifest: Manifest | None) -> list[str]:
    names = [*(p["path"] for p in manifest["parts"]), *manifest["other_files"]] if manifest else []
    return [name for name in names if _OWN_NAME.fullmatch(name)]


def _as_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2, default=str).encode() + b"\n"
