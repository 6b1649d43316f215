"""Parquet: pieces are runs of row groups, and only the needed columns are fetched."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from scorebeam.models import storage
from scorebeam.transforms.formats.base import MAX_BATCH_ROWS, Chunk, Damage, Piece, Reader

_STREAM_BUFFER_BYTES = _SMALL_FILE_BYTES = 2**18


class ParquetReader(Reader):
    _decoded_bytes = 0

    def schema(self) -> pa.Schema:
        with self._open() as file:
            self._decoded_bytes = int(file.metadata.num_rows * _row_bytes(file.metadata))
            return file.schema_arrow.remove_metadata()

    def decoded_bytes(self) -> int:
        return self._decoded_bytes

    def plan(self) -> list[Piece]:
        with self._open() as file:
            groups, target = file.metadata, self._batch_rows(file)
        pieces, start, first_row, rows = [], 0, 1, 0
        for index in range(groups.num_row_groups):
            more = groups.row_group(index).num_rows
            if rows and rows + more > target:
                pieces.append(Piece(self.file, start, index, first_row))
                start, first_row, rows = index, first_row + rows, 0
            rows += more
        return [*pieces, Piece(self.file, start, None, first_row)]

    def read(self, piece: Piece) -> Iterator[Chunk]:
        with self._open() as file:
            groups = range(file.metadata.num_row_groups)[piece.start : piece.stop]
            remaining = sum(file.metadata.row_group(index).num_rows for index in groups)
            if not remaining:
                return
            batch_count = max(round(remaining / self._batch_rows(file)), 1)
            names = self.select(file.schema_arrow.names)
            for batch in file.iter_batches(-(-remaining // batch_count), groups, names, False):
                remaining -= batch.num_rows
                yield Chunk(pa.Table.from_batches([batch.replace_schema_metadata()]))
        if remaining:
            raise Damage("its pages do not hold the rows that its footer lists")

    def _open(self) -> pq.ParquetFile:
        # A store wants few, large requests; a disk lets a huge row group stream in little memory.
        remote = storage.is_remote(self.file.path)
        if self.file.size <= _SMALL_FILE_BYTES:
            whole = pa.BufferReader(storage.read_bytes(self.file.path))
            return pq.ParquetFile(whole, pre_buffer=False, page_checksum_verification=True)
        filesystem, inner = storage.locate(self.file.path)
        return pq.ParquetFile(
            inner,
            filesystem=filesystem,
            pre_buffer=remote,
            buffer_size=0 if remote else _STREAM_BUFFER_BYTES,
            page_checksum_verification=True,
        )

    def _batch_rows(self, file: pq.ParquetFile) -> int:
        share = min(len(self.projection.names) / max(file.metadata.num_columns, 1), 1)
        row_bytes = max(_row_bytes(file.metadata) * share, 1)
        return min(max(int(self.options.split_bytes / row_bytes), 1), MAX_BATCH_ROWS)


def _row_bytes(metadata: pq.FileMetaData) -> float:
    """Encoded sizes understate repetitive columns, so each counts as four bytes at least."""
    encoded = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return float(max(encoded / max(metadata.num_rows, 1), 4 * metadata.num_columns))
