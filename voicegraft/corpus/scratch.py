"""Temporary files that keep a job's memory from growing with its input. They hold only what this process wrote."""

import pickle
import sqlite3
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from voicegraft.corpus.records import BadRow, Record
from voicegraft.errors import VoicegraftError

ROWS_IN_A_BLOCK = 64


class DiskDict:
    """A dictionary with text keys that spills into `TMPDIR`. It keeps the order in which keys were first set."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # any thread may collect it
        self._database.execute("CREATE TABLE items (key PRIMARY KEY, value)")
        weakref.finalize(self, self._database.close)

    def __setitem__(self, key: str, value: object) -> None:
        upsert = "INSERT INTO items VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        try:
            self._database.execute(upsert, (key.encode(errors="surrogatepass"), pickle.dumps(value)))
        except sqlite3.OperationalError as error:
            raise VoicegraftError(f"Cannot write a temporary file: {error}. Set TMPDIR.") from error

    def get(self, key: str, default: object = None) -> Any:
        query = "SELECT value FROM items WHERE key = ?"
        found = self._database.execute(query, [key.encode(errors="surrogatepass")]).fetchone()
        return pickle.loads(found[0]) if found else default

    def items(self) -> Iterator[tuple[str, Any]]:
        for key, value in self._database.execute("SELECT key, value FROM items ORDER BY rowid"):
            yield key.decode(errors="surrogatepass"), pickle.loads(value)


class Replay:
    """Gives the rows of an input many times, but reads the input once.

    It reads the input each time if the rows hold the bytes of their audio, or if `TMPDIR` is full.
    """

    def __init__(self, read: Callable[[], Iterable[Record | BadRow]]) -> None:
        self._read = read
        self._file: IO[bytes] | None = None
        self._block_sizes: list[int] = []
        self._is_tried = False

    def __iter__(self) -> Iterator[Record | BadRow]:
        if self._file:
            self._file.seek(0)
            for size in self._block_sizes:
                yield from pickle.loads(zlib.decompress(self._file.read(size)))
        elif self._is_tried:
            yield from self._read()
        else:
            self._is_tried = True
            yield from self._record()

    def _record(self) -> Iterator[Record | BadRow]:
        rows = iter(self._read())
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        while block := list(islice(rows, ROWS_IN_A_BLOCK)):
            yield from block
            if not self._store(block, file):
                file.close()
                yield from rows
                return
        self._file = file

    def _store(self, block: list[Record | BadRow], file: IO[bytes]) -> bool:
        messages = (message for row in block if isinstance(row, Record) for message in row.messages)
        if any(message.audio and isinstance(message.audio.content, bytes) for message in messages):
            return False
        with suppress(OSError, pickle.PicklingError, AttributeError):  # the last is for a local class
            data = zlib.compress(pickle.dumps(block), level=1)
            self._block_sizes.append(len(data))
            return file.write(data) == len(data)
        return False
