"""JSON Lines: a library parses a block at once, and Python steps in only where that fails."""

import contextlib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.json as arrow_json

from scorebeam.models.errors import RequestError
from scorebeam.models.feature import is_list, is_number, item_type
from scorebeam.models.scoring import BadRow, shown
from scorebeam.transforms.formats.base import MAX_NESTING, Chunk, table_of
from scorebeam.transforms.formats.buffers import Bytes, joined
from scorebeam.transforms.formats.lines import frame_lines, past_byte_order_mark
from scorebeam.transforms.formats.records import Block, RecordReader
from scorebeam.transforms.formats.values import column_of

_PARSE_BYTES = 2**20
_TYPING_ROWS = 20
_POLARS_TYPES = {pa.float64(): "Float64", pa.int64(): "Int64", pa.string(): "String"}
POLARS_MIN_BYTES = 2**22
"""Below this, importing Polars would cost more than it saves."""


class JsonLinesReader(RecordReader):
    has_schema = False
    is_text = True

    def schema(self) -> pa.Schema:
        if self.head(64).tobytes().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            raise RequestError(
                f"{self.file.path} is one JSON array. Save it as JSON Lines, an object to a line."
            )
        return pa.schema(self._types_in(self.first_block().records()))

    def first_offset(self) -> int:
        return past_byte_order_mark(self.head(3))

    def frame(self, data: Bytes, at_end: bool, first_row: int) -> Block:
        return frame_lines(data, at_end)

    def parse(self, block: Block, first_row: int) -> Iterator[Chunk]:
        if not block.rows:
            return
        chunk = self._parse_at_once(block) or self._parse_line_by_line(block.records())
        table = chunk.table
        chunk.seen = frozenset(
            n for n in self.projection.watched if table[n].null_count < len(table)
        )
        yield chunk

    def _parse_at_once(self, block: Block) -> Chunk | None:
        if not self._is_strict and (flat := _parse_flat(block, self._types)) is not None:
            return Chunk(flat)
        lines, longest = block.records(), int((block.stops - block.starts).max())
        types = self._first_types | self._types if self._is_strict else self._types
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            table = arrow_json.read_json(
                pa.BufferReader(joined(lines)),
                arrow_json.ReadOptions(
                    use_threads=False, block_size=max(_PARSE_BYTES, 2 * longest)
                ),
                arrow_json.ParseOptions(
                    explicit_schema=pa.schema(types),
                    unexpected_field_behavior="error" if self._is_strict else "ignore",
                ),
            )
            table.validate(full=True)  # Arrow's parser lets bytes through that are not UTF-8.
            if table.num_rows == len(lines) and not (self.projection.everything and self._strays):
                return Chunk(table.select(list(self._types)))
        return None

    def _parse_line_by_line(self, lines: pa.Array) -> Chunk:
        rows, bad_rows = [], []
        for position, line in enumerate(lines.to_pylist()):
            row = self._load(line)
            if row is None:
                reason = f"it is not one JSON object, at most {MAX_NESTING} deep: {shown(line)}"
                bad_rows.append(BadRow(position, None, reason))
            elif self.projection.everything and (strays := row.keys() - self._types.keys()):
                raise self.unknown_column(min(strays))
            rows.append(row or {})
        columns = {}
        for name, type_ in self._types.items():
            columns[name], misfits = column_of(name, [row.get(name) for row in rows], type_)
            bad_rows += misfits
        return Chunk(table_of(columns, len(rows)), bad_rows)

    def _load(self, line: bytes) -> dict[str, Any] | None:
        try:
            row = json.loads(line.decode("utf-8-sig"))
        except UnicodeError:
            raise self.not_text() from None
        except (ValueError, RecursionError):
            return None
        shallow = line.count(b"[") + line.count(b"{") <= MAX_NESTING or _depth(row) <= MAX_NESTING
        return row if isinstance(row, dict) and shallow else None

    def _types_in(self, lines: pa.Array) -> dict[str, pa.DataType]:
        rows = [self._load(line) or {} for line in lines.to_pylist()]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: _infer([row[name] for row in rows if name in row]) for name in names}

    @cached_property
    def _first_types(self) -> dict[str, pa.DataType]:
        return self._types_in(self.first_block().records()[:_TYPING_ROWS])

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        """What to parse each needed column as."""
        types = {}
        for name in {**self.projection.features, **self._first_types}:
            if (wanted := self.projection.feature_type(name)) is not None:
                types[name] = _parse_type(self._first_types.get(name, pa.null()), wanted)
        for name, carried in self.projection.carried.items():
            if name not in types or not self.options.may_round(name):
                types[name] = carried or pa.string()
        return types

    @cached_property
    def _strays(self) -> set[str]:
        return self._first_types.keys() - self._types.keys()

    @cached_property
    def _is_strict(self) -> bool:
        """Whether a field that the types lack, at any depth, would be lost from the output."""
        nested = any(pa.types.is_struct(item_type(type_)) for type_ in self._types.values())
        return self.projection.everything or nested


def _parse_flat(block: Block, types: dict[str, pa.DataType]) -> pa.Table | None:
    """Polars takes half of Arrow's time, but cannot tell of fields that it was not asked for."""
    if block.consumed < POLARS_MIN_BYTES or not types or set(types.values()) - _POLARS_TYPES.keys():
        return None
    import polars

    schema = {name: getattr(polars, _POLARS_TYPES[type_]) for name, type_ in types.items()}
    try:
        frame = polars.read_ndjson(joined(block.records()).to_pybytes(), schema=schema)
    except polars.exceptions.PolarsError:
        return None
    return frame.to_arrow().cast(pa.schema(types)) if frame.height == block.rows else None


def _parse_type(found: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """Arrow's parser converts nothing, so it is asked for what the first rows hold."""
    shape = wanted if found == pa.null() else found
    item = item_type(wanted if item_type(found) == pa.null() else found)
    if not is_number(item):
        item = pa.string()
    elif pa.types.is_floating(item_type(wanted)) and item != pa.bool_():
        item = pa.float64()  # Whole numbers in the first rows say nothing of the rest.
    return pa.list_(item) if is_list(shape) else item


def _infer(values: list[Any]) -> pa.DataType:
    """The values' common type or, if they have none, that of the first half or quarter."""
    while values:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values).type
        values = values[: len(values) // 2]
    return pa.string()


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth
