"""Recordings that lie inside a tar, an Arrow file or a Parquet file, and are read only by the rank that needs them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

PARQUET_BATCH_ROWS = 32
PARQUET_BUFFER_BYTES = 1 << 20
ARROW_OFFSETS = {pyarrow.binary(): np.int32, pyarrow.large_binary(): np.int64}


@dataclass(frozen=True)
class ByteRange:
    """A member of an uncompressed tar, or a cell of an Arrow file."""

    path: Path
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.path} at byte {self.offset}"

    def read_bytes(self) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            return file.read(self.size)


@dataclass(frozen=True)
class ParquetCell:
    """One value of a binary column. Reading it costs as much as reading its row group up to there."""

    path: Path
    column: str  # such as `audio.bytes`
    group: int
    row: int  # within the group
    name: str | None = None  # of the file that it was made from

    def __str__(self) -> str:
        return f"{self.path} at {self.column} of row {self.row + 1} in group {self.group + 1}"

    def read_bytes(self) -> bytes:
        try:
            return _cursor(self.path, self.path.stat().st_ctime_ns, self.column).read(self.group, self.row)
        except (pyarrow.ArrowException, StopIteration, IndexError) as error:
            raise OSError(f"the Parquet file is damaged ({error})") from error


Embedded = ByteRange | ParquetCell


def arrow_rows(path: Path) -> tuple[pyarrow.Schema, Iterator[dict[str, Any]]]:
    """Maps an Arrow stream into memory, and gives each binary cell as its place, so that no audio is read."""
    with pyarrow.memory_map(str(path)) as file:
        mapped = file.read_buffer()
    batches = pyarrow.ipc.open_stream(mapped)

    def values(column: pyarrow.Array) -> list[Any]:
        if isinstance(column, pyarrow.StructArray) and column.type.num_fields and not column.null_count:
            names = [field.name for field in column.type]
            return [dict(zip(names, row, strict=True)) for row in zip(*map(values, column.flatten()), strict=True)]
        if column.type in ARROW_OFFSETS:
            _, offsets, data = column.buffers()
            if data and 0 <= (start := data.address - mapped.address) < mapped.size:  # not if it was compressed
                bounds = np.frombuffer(offsets, ARROW_OFFSETS[column.type], column.offset + len(column) + 1).tolist()
                return [
                    ByteRange(path.absolute(), start + first, end - first) if end > first else None
                    for first, end in pairwise(bounds[column.offset :])
                ]
        return column.to_pylist()

    def rows() -> Iterator[dict[str, Any]]:
        for batch in batches:
            batch.validate(full=True)
            for cells in zip(*map(values, batch.columns), strict=True):
                yield dict(zip(batch.schema.names, cells, strict=True))

    return batches.schema, rows()


def open_parquet(path: Path) -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)


def whole_binary_columns(file: pyarrow.parquet.ParquetFile) -> Iterator[list[str]]:
    """Yields, for each row group, the columns such as `audio.bytes` that are known to have bytes in every row."""
    binary = {
        number: column.path
        for number, column in enumerate(file.schema)
        if (column.physical_type, column.logical_type.type) == ("BYTE_ARRAY", "NONE")
        and "." not in column.path.removesuffix(".bytes")
    }
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        yield [name for number, name in binary.items() if _has_no_nulls(group.column(number))]


def _has_no_nulls(chunk: pyarrow.parquet.ColumnChunkMetaData) -> bool:
    # pyarrow aborts the process if it is asked for the statistics of a chunk whose type is not the schema's.
    return chunk.physical_type == "BYTE_ARRAY" and chunk.is_stats_set and chunk.statistics.null_count == 0


class _ColumnCursor:
    """Keeps its place in a column, so that cells which are asked for in order are read once."""

    def __init__(self, path: Path, column: str) -> None:
        self._file = open_parquet(path)
        self._column = column
        self._batches: Iterator[pyarrow.RecordBatch] = iter(())
        self._group: int | None = None
        self._first_row = 0
        self._values: list[bytes] = []

    def read(self, group: int, row: int) -> bytes:
        if group != self._group or row < self._first_row:
            self._batches = self._file.iter_batches(PARQUET_BATCH_ROWS, [group], [self._column], use_threads=False)
            self._group = group
            self._first_row = 0
            self._values = []
        while row >= self._first_row + len(self._values):
            cells = next(self._batches).column(0)
            self._first_row += len(self._values)
            self._values = (cells.field(0) if isinstance(cells, pyarrow.StructArray) else cells).to_pylist()
        return self._values[row - self._first_row] or b""


@lru_cache(maxsize=2)  # a row may have a user's recording and a reply's
def _cursor(path: Path, ctime_ns: int, column: str) -> _ColumnCursor:
    return _ColumnCursor(path, column)
