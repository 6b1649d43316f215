"""CSV as programs and spreadsheets save it. Forwarded cells stay text; features are numbers."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from scorebeam.models.conversion import spread
from scorebeam.models.errors import RequestError
from scorebeam.models.feature import is_number, item_type
from scorebeam.models.scoring import BadRow, good_rows, shown
from scorebeam.transforms.formats.base import Chunk, tidied_column
from scorebeam.transforms.formats.buffers import Bytes, joined
from scorebeam.transforms.formats.csv_layout import (
    Layout,
    find_decimal_mark,
    find_layout,
    split_fields,
)
from scorebeam.transforms.formats.lines import frame_lines, has_quotes
from scorebeam.transforms.formats.records import HEAD_BYTES, Block, RecordReader

_PARSE_BYTES = 2**20
_DECIMAL_SAMPLE_ROWS = 1000


class CsvReader(RecordReader):
    is_text = True

    def schema(self) -> pa.Schema:
        self.select(self._layout.names)
        return pa.schema((name, pa.string()) for name in self._layout.names)

    def first_offset(self) -> int:
        return self._layout.first_offset

    def frame(self, data: Bytes, at_end: bool, first_row: int) -> Block:
        return frame_lines(data, at_end, self._layout.separator)

    def unfinished(self, row: int) -> str:
        return f"a quote that opens in row {row:,} is never closed"

    def parse(self, block: Block, first_row: int) -> Iterator[Chunk]:
        if not block.rows:
            yield Chunk(pa.table({}), empty_rows=block.empty_rows)
            return
        text = dict.fromkeys(self.select(self._layout.names), pa.string())
        numbers = {n: t for n, t in self._numbers.items() if n not in self.projection.carried}
        try:
            table, bad_rows = self._parse(block, text | numbers)
        except pa.ArrowInvalid:  # Some cell is no plain number: the model's conversion finds it.
            table, bad_rows = self._parse_as_text(block, text)
        if self._decimal_mark == ",":
            for name in self._numbers:
                if table[name].type == pa.string():
                    table = table.append_column(tidied_column(name), _with_points(table[name]))
        for name in text.keys() - self._numbers.keys():
            labels = self.projection.labels.get(name) or self.projection.labels.get(
                name.replace(" ", "_")
            )
            if labels and (cells := _without_padding(table[name], labels)) is not None:
                table = table.append_column(tidied_column(name), cells)
        yield Chunk(table, bad_rows, empty_rows=block.empty_rows)

    def _parse_as_text(
        self, block: Block, types: dict[str, pa.DataType]
    ) -> tuple[pa.Table, list[BadRow]]:
        try:
            return self._parse(block, types)
        except pa.ArrowInvalid as error:
            if "UTF8" in str(error):
                raise self.not_text() from None
            raise

    def _parse(self, block: Block, types: dict[str, pa.DataType]) -> tuple[pa.Table, list[BadRow]]:
        bad_rows = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            reason = (
                f"it has {row.actual_columns} fields, but the header has {row.expected_columns}"
            )
            bad_rows.append(BadRow(row.number - 1, None, f"{reason}: {shown(row.text)}"))
            return "skip"

        longest = int((block.stops - block.starts).max())
        table = arrow_csv.read_csv(
            pa.BufferReader(joined(block.records())),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=max(_PARSE_BYTES, 2 * longest),
                column_names=self._layout.names,
            ),
            arrow_csv.ParseOptions(
                delimiter=self._layout.separator,
                newlines_in_values=has_quotes(block.data),
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                column_types=types or {self._layout.names[0]: pa.binary()},
                include_columns=list(types) or self._layout.names[:1],
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=self._decimal_mark,
            ),
        ).select(list(types))
        if bad_rows:
            good = good_rows(block.rows, (row.position for row in bad_rows))
            table = spread(table, good)
        return table, bad_rows

    @cached_property
    def _layout(self) -> Layout:
        for size in HEAD_BYTES // 16, HEAD_BYTES:
            head = self.head(size)
            try:
                layout = find_layout(head, len(head) < size, self.projection.names)
            except UnicodeError:
                raise self.not_text() from None
            if layout:
                if any("\0" in name for name in layout.names):
                    raise self.not_text()
                return layout
        raise RequestError(
            f"{self.file.path} has no header row in its first {HEAD_BYTES >> 20} MiB. "
            "Start the file with its column names."
        )

    @cached_property
    def _numbers(self) -> dict[str, pa.DataType]:
        """The numeric features, and what to parse them as. Integers are left to the model."""
        types = {name: self.projection.feature_type(name) for name in self._layout.names}
        return {
            name: pa.string() if pa.types.is_integer(item_type(type_)) else pa.float64()
            for name, type_ in types.items()
            if type_ is not None and is_number(item_type(type_))
        }

    @cached_property
    def _decimal_mark(self) -> str:
        separator = self._layout.separator
        if self.options.decimal or not self._numbers:
            return self.options.decimal or "."
        block = self.first_block()
        if separator == "," and not has_quotes(block.data):
            return "."
        cells = []
        for record in block.records()[:_DECIMAL_SAMPLE_ROWS].to_pylist():
            with contextlib.suppress(UnicodeError):  # Reported only if a needed column has it.
                row = zip(self._layout.names, split_fields(record, separator), strict=False)
                cells += [cell for name, cell in row if name in self._numbers]
        mark, doubtful = find_decimal_mark(cells, separator)
        if doubtful:
            raise RequestError(
                f'{self.file.path} holds numbers such as "{doubtful}", which may be a fraction or '
                'have its thousands grouped.\nName the decimal mark with --decimal "," or "."; '
                "thousands must not be grouped."
            )
        return mark


def _without_padding(text: pa.ChunkedArray, labels: Sequence[object]) -> pa.ChunkedArray | None:
    """Trims the cells that are labels only when trimmed. None if there are no such cells."""
    known = pa.array(map(str, labels), pa.string())
    cells = text.unique()
    padded = cells.filter(
        pc.and_not(pc.is_in(pc.utf8_trim_whitespace(cells), known), pc.is_in(cells, known))
    )
    if not len(padded):
        return None
    return pc.if_else(pc.is_in(text, padded), pc.utf8_trim_whitespace(text), text)


def _with_points(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Respells decimal commas, and spoils cells with a point, which there groups thousands."""
    text = pc.replace_substring_regex(text, r"^(.*\..*)$", r"\1 among decimal commas")
    return pc.replace_substring_regex(text, r"^(\s*[+-]?\d*),(\d+([eE][+-]?\d+)?\s*)$", r"\1.\2")
