"""What every tree importer returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from packaging.version import Version

from scorebeam.models.columns.feature import Feature
from scorebeam.models.trees.forest import Forest
from scorebeam.models.trees.heads import TreeHead
from scorebeam.models.trees.library import Library


@dataclass(frozen=True, kw_only=True)
class ImportedTrees:
    features: Sequence[Feature]
    forest: Forest | None
    """None for a model that only its library can score."""
    head: TreeHead
    library: Library
    """The fallback, and the oracle that the forest and the head are checked against."""
    facts: dict[str, Any]
    """For `describe`, starting with `kind`."""
    unknown: Sequence[str] = ()
    """What the importer did not know, such as `the field "x"`. Any entry forces the check."""
    always_check: bool = False
    """For an importer that has already paid for loading the library."""
    prepare: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda features: features
    """Turns the features into the columns that both the forest and the library read."""
    columns: Sequence[Feature] = ()
    """Describes those columns, if they are not the features. One with categories holds codes."""
    owners: Sequence[int] = ()
    """For each column, the position of the feature that gets its contributions, if one should."""
    encode: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda columns: columns
    """Turns the columns into numbers for the forest, if the library reads some as text."""
    probe_labels: Mapping[int, pa.Array] = field(default_factory=dict)
    """For each such column, the labels to try in the check."""

    @property
    def explained_names(self) -> list[str]:
        """What the contributions belong to, in their order."""
        return [
            f.name for f in (self.features if len(self.owners) else self.columns or self.features)
        ]


def newer_than(tested: str, version: str) -> list[str]:
    """An entry for `unknown`, unless the version is at most a patch beyond the newest tested."""
    return [f"version {version}"] * (Version(version).release[:2] > Version(tested).release[:2])


def unknown_fields(found: Iterable[str], known: Iterable[str]) -> list[str]:
    return [f'the field "{name}"' for name in sorted(set(found).difference(known))]
