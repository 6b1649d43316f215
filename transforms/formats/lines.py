"""Finds where the records of a text file end, minding quotes exactly as Arrow's parser does."""

import codecs

import numpy as np

from scorebeam.models.intrinsics import SEARCHED_BYTES, bytes_before
from scorebeam.models.jit import compiled, compiled_in_place
from scorebeam.transforms.formats.buffers import Bytes, Positions, as_int, doubled
from scorebeam.transforms.formats.records import Block

_QUOTE, _LF, _CR, _SPACE, _TAB = b'"\n\r \t'
_NO_SEPARATOR = -1


def frame_lines(data: Bytes, at_end: bool, separator: str | None = None) -> Block:
    """Lines with their ends, less the empty ones. Quotes count only where there is a separator."""
    code = ord(separator) if separator else _NO_SEPARATOR
    starts, stops, consumed, empty_rows = _scan(data, code, at_end)
    return Block(data, starts, stops, consumed, len(starts), empty_rows)


def past_byte_order_mark(head: Bytes) -> int:
    return len(codecs.BOM_UTF8) * (head[:3].tobytes() == codecs.BOM_UTF8)


@compiled_in_place
def has_quotes(data: Bytes) -> bool:
    found = False
    for index in range(len(data)):
        found |= data[index] == np.uint8(_QUOTE)
    return found


@compiled
def _scan(data: Bytes, separator: int, at_end: bool) -> tuple[Positions, Positions, int, int]:
    starts, stops = np.empty(1024, np.int64), np.empty(1024, np.int64)
    count = start = empty_rows = 0
    while start < len(data):
        stop = _record_stop(data, start, separator, at_end)
        if stop < 0:
            break
        at, has_separator = start, False
        while at < stop and (data[at] == separator or _is_blank(data[at])):
            has_separator |= data[at] == separator
            at += 1
        if at == stop:
            empty_rows += has_separator
        else:
            if count == len(starts):
                starts, stops = doubled(starts), doubled(stops)
            starts[count], stops[count] = start, stop
            count += 1
        start = stop
    return starts[:count], stops[:count], start, empty_rows


@compiled_in_place
def _record_stop(data: Bytes, start: int, separator: int, at_end: bool) -> int:
    """The position past the record's line end, or -1 if `data` does not hold all of it."""
    quote = _LF if separator == _NO_SEPARATOR else _QUOTE
    at, quoted = _next_of(data, start, quote), False
    while at < len(data):
        byte, following = data[at], data[at + 1] if at + 1 < len(data) else 0
        if byte != _QUOTE:
            if not quoted:
                return at + (2 if byte == _CR and following == _LF else 1)
        elif not quoted:  # Anywhere but at the start of a field, a quote is a plain character.
            quoted = at == start or data[at - 1] == separator
        elif following == _QUOTE:
            at += 1
        else:
            quoted = False
        at = _next_of(data, at + 1, quote)
    return len(data) if at_end and not quoted else -1


@compiled_in_place
def _next_of(data: Bytes, at: int, quote: int) -> int:
    """The next line end or `quote`."""
    while at + SEARCHED_BYTES <= len(data):
        passed = bytes_before(data, at, (quote, _LF, _CR))
        if passed < SEARCHED_BYTES:
            return as_int(at + passed)
        at += SEARCHED_BYTES
    while at < len(data) and data[at] != quote and data[at] != _LF and data[at] != _CR:
        at += 1
    return at


@compiled
def _is_blank(byte: int) -> bool:
    return byte in (_SPACE, _TAB, _LF, _CR)
