"""Works out how a CSV file was saved, from the columns that the job expects to find in it."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from scorebeam.transforms.formats.buffers import Bytes
from scorebeam.transforms.formats.lines import frame_lines, past_byte_order_mark

_SEPARATORS = ",;\t|"
_MAX_ROWS_ABOVE_HEADER = 50
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Layout(NamedTuple):
    separator: str
    names: list[str]
    first_offset: int


def find_layout(head: Bytes, at_end: bool, expected: Collection[str]) -> Layout | None:
    """The separator and the row that show the most expected names. None if there is no row."""
    folded = {_fold(name) for name in expected}
    best, best_rank = None, (-1, 0)
    for layout in _candidates(head, at_end):
        matches = len(folded.intersection(map(_fold, layout.names)))
        # With no name to go by, only the first row can be the header.
        if matches or best is None or layout.first_offset <= best.first_offset:
            rank = (matches, len(layout.names))
            if rank > best_rank:
                best, best_rank = layout, rank
        if matches == len(folded) > 1:
            break
    return best._replace(names=_spell_as_expected(best.names, expected)) if best else None


def split_fields(record: bytes, separator: str) -> list[str]:
    """Raises UnicodeError for bytes that are not UTF-8."""
    try:
        return next(csv.reader([record.decode()], delimiter=separator))
    except csv.Error:  # A field too long for the standard library is no name and no number.
        return []


class DecimalMark(NamedTuple):
    mark: str
    doubtful: str | None = None
    """A value such as 1,234, if every value reads as well with the mark grouping thousands."""


def find_decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """Goes by the numeric cells of the first rows. Later rows that disagree are rejected."""
    fractions = [match for cell in cells if (match := _FRACTION.fullmatch(cell.strip()))]
    if certain := [match[1] for match in fractions if not _THOUSANDS.fullmatch(match[0])]:
        return DecimalMark(max(".,", key=certain.count))
    doubtful = [match[0] for match in fractions if match[1] == "," or separator == ";"]
    return DecimalMark(".", doubtful[0] if doubtful else None)


def _candidates(head: Bytes, at_end: bool) -> Iterator[Layout]:
    skip = past_byte_order_mark(head)
    for separator in _SEPARATORS:
        block = frame_lines(head[skip:], at_end, separator)
        for start, stop in zip(block.starts[:_MAX_ROWS_ABOVE_HEADER], block.stops, strict=False):
            names = split_fields(block.data[start:stop].tobytes(), separator)
            yield Layout(separator, names, skip + int(stop))


def _spell_as_expected(names: list[str], expected: Collection[str]) -> list[str]:
    names = [name if name in expected else name.strip() for name in names]
    exact = {*names, *(name.replace(" ", "_") for name in names)}
    lacking = {_fold(name): name for name in expected if name not in exact}
    return [
        name if name in expected else lacking.get(_fold(name), name or f"column_{position}")
        for position, name in enumerate(names, start=1)
    ]


def _fold(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")
