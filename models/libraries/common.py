"""What the libraries' adapters share: short errors, category labels and a row to try."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from scorebeam.models.conversion import convert
from scorebeam.models.errors import DataError, RequestError
from scorebeam.models.feature import Feature

_LONGEST_REASON = 200


class Uncovered(Exception):
    """A tree model has something that our kernel lacks, and so its own library scores it."""


def first_line(text: object) -> str:
    """The start of a library's message, which may quote a whole row."""
    line = str(text).strip().partition("\n")[0]
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[: _LONGEST_REASON + 1])
    return shown[:_LONGEST_REASON] + "…" * (len(shown) > _LONGEST_REASON)


def unreadable(library: str, error: Exception) -> RequestError:
    return RequestError(
        f"{library} cannot load the model ({first_line(error)}). "
        f"Save or copy it again, or upgrade {library}."
    )


def category(name: str) -> Feature:
    """A feature whose labels the library compares as text. Read it with `labels_as_text`."""
    return Feature(name, pa.string(), also_accepts=(pa.bool_(), pa.float32(), pa.float64()))


def labels_as_text(column: pa.Array, name: str, booleans: Sequence[str]) -> pa.Array:
    """A null becomes "". `booleans` are the library's spellings of false and true."""
    if pa.types.is_boolean(column.type):
        column = pc.if_else(column, booleans[1], booleans[0])
    elif pa.types.is_floating(column.type):
        # One null is enough for pandas to store the category 7 as 7.0.
        column, fractional = convert(column, pa.int64())
        if fractional is not None and fractional.any():
            raise DataError(f'the category "{name}" must be text or a whole number')
    return column.cast(pa.string()).fill_null("")


def blank_row(features: Sequence[Feature]) -> pa.RecordBatch:
    """A valid row to score at load, which shows the outputs' types."""
    row = {feature.name: _zero(feature.type) for feature in features}
    return pa.RecordBatch.from_pylist([row], pa.schema((f.name, f.type) for f in features))


def _zero(type_: pa.DataType) -> object:
    if isinstance(type_, pa.ListType | pa.FixedSizeListType):
        return [_zero(type_.value_type)] * getattr(type_, "list_size", 2)
    return pa.scalar(0).cast(type_).as_py()
