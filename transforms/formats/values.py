"""Python values as Arrow columns, for dict rows and for JSON that Arrow's own parser refuses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scorebeam.models.conversion import Converted, convert, describe_type
from scorebeam.models.errors import RequestError
from scorebeam.models.feature import is_number, item_type
from scorebeam.models.scoring import BadRow, shown

_REFUSALS = (pa.ArrowException, OverflowError, RequestError, TypeError, UnicodeError)


def as_dict(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if not hasattr(row, "_asdict"):
        raise RequestError(f"Got a {type(row).__name__}. Give Arrow batches, dicts or Beam rows.")
    return dict(row._asdict())


def column_of(
    name: str, values: Sequence[Any], type_: pa.DataType
) -> tuple[pa.Array, list[BadRow]]:
    """A column with nulls in place of the values that do not fit, and those values' rows."""
    by_class: dict[type, list[int]] = defaultdict(list)
    for row, value in enumerate(values):
        by_class[type(value)].append(row)
    order: list[int] = []
    misfits: list[int] = []
    pieces = [pa.nulls(0, type_)]
    # Arrow would read True as 1 and cut 1.5 to 1, so each class is converted apart, with checks.
    pending = list(by_class.values())
    while pending:
        rows = pending.pop()
        try:
            piece, bad = _fit(pa.array([values[row] for row in rows], from_pandas=True), type_)
        except _REFUSALS:
            if len(rows) > 1:
                pending += [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
                continue
            piece, bad = _fit_as_text(values[rows[0]], type_)
        order += rows
        pieces.append(piece)
        misfits += [] if bad is None else np.array(rows)[bad].tolist()
    reason = f"but {describe_type(type_)} is needed"
    return pa.concat_arrays(pieces).take(np.argsort(order)), [
        BadRow(row, name, f'column "{name}" holds {shown(values[row])}, {reason}')
        for row in misfits
    ]


def _fit(column: pa.Array, type_: pa.DataType) -> Converted:
    if column.type == type_:
        return Converted(column)
    if not pa.types.is_struct(item_type(type_)):
        return convert(column, type_)
    found, wanted = pa.schema({"": column.type}), pa.schema({"": type_})
    if pa.unify_schemas([wanted, found], promote_options="permissive") != wanted:
        raise TypeError("casting would drop a field")
    return Converted(column.cast(type_))


def _fit_as_text(value: object, type_: pa.DataType) -> Converted:
    if isinstance(value, int) and is_number(type_):  # Too large for Arrow to infer.
        return convert(pa.array([str(value)]), type_)
    return Converted(pa.nulls(1, type_), np.ones(1, np.bool_))
