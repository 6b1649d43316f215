"""File formats: a reader for each input format, and an encoder for each output format."""

import importlib
from typing import cast

from scorebeam.transforms.formats.base import InputFile, Projection, Reader, ReadOptions

INPUT_FORMATS = {
    "parquet": "ParquetReader",
    "csv": "CsvReader",
    "tfrecord": "TfRecordReader",
    "jsonl": "JsonLinesReader",
    "avro": "AvroReader",
}


def reader_class(format: str) -> type[Reader]:
    # Imported by name: most readers bring compiled kernels that other jobs need not load.
    module = importlib.import_module(f"scorebeam.transforms.formats.{format}")
    return cast(type[Reader], getattr(module, INPUT_FORMATS[format]))


def open_reader(file: InputFile, projection: Projection, options: ReadOptions) -> Reader:
    return reader_class(file.format)(file, projection, options)
