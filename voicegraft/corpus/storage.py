"""Byte ranges from folders, fsspec URLs and `pipe:` commands, with bounded retries."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import fsspec

from voicegraft.corpus.shard_format import SHARD_NAME
from voicegraft.errors import VoicegraftError

PIPE = "pipe:"
PACKAGED = "packaged:"
PACKAGED_ROOT = Path(__file__).parent.parent / "demo_corpus"


class StorageError(VoicegraftError):
    """A file that stayed unreadable or short through every retry."""


@dataclass(frozen=True)
class Folder:
    """Where sibling files are: a file's address is `prefix + name + suffix`."""

    prefix: str
    suffix: str = ""

    @classmethod
    def split(cls, location: str) -> tuple["Folder", str | None]:
        """Returns the folder of a location, and the shard that it names, if it names one."""
        if location.startswith(PACKAGED):
            location = str(PACKAGED_ROOT / location.removeprefix(PACKAGED))
        names = list(SHARD_NAME.finditer(location))
        if names and (location.startswith(PIPE) or names[-1].end() == len(location)):
            return cls(location[: names[-1].start()], location[names[-1].end() :]), names[-1].group()
        if location.startswith(PIPE):
            raise VoicegraftError(f"{location} must name shards, as in pipe:cat data/shard-{{000000..000009}}.tar")
        return cls(location.rstrip("/") + "/"), None

    def address(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"


class StoredFile:
    """Reads ranges of one file. A source that cannot seek is copied once to a nameless temporary file."""

    def __init__(self, address: str, size: int | None = None, retries: int = 3) -> None:
        self.address = address
        self.size = size
        self.retries = retries
        self._copy: IO[bytes] | None = None

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        """Returns exactly the bytes from `start` to `end`, which defaults to the end of the file."""
        end = self.size if end is None else end
        return self._retry(lambda: self._read_once(start, end))

    def _retry(self, action: Callable[[], bytes]) -> bytes:
        for attempt in range(self.retries + 1):
            time.sleep(min(0.25 * (2**attempt - 1), 30))
            try:
                return action()
            except ImportError as error:
                raise VoicegraftError(f"{self.address}: {error}") from error
            except Exception as error:  # each fsspec back end has exceptions of its own
                self._copy = None
                problem = "it does not exist" if isinstance(error, FileNotFoundError) else str(error) or repr(error)
        raise StorageError(f"Cannot read {self.address} after {self.retries + 1} tries: {problem}.")

    def _read_once(self, start: int, end: int | None) -> bytes:
        if self._copy is None and self.address.startswith(PIPE):
            self._copy = self._run_pipe()
        if self._copy is None:
            # fsspec would read a `::` in a folder's name as a chain of file systems.
            is_path = "://" not in self.address and "::" in self.address
            filesystem, path = (fsspec.filesystem("file"), self.address) if is_path else fsspec.url_to_fs(self.address)
            data = filesystem.cat_file(path) if end is None else filesystem.cat_file(path, start=start, end=end)
            if end is not None and len(data) > end - start:  # an HTTP server that ignores ranges sent it all
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115
                self._copy.write(data)
        if self._copy is not None:
            self._copy.seek(start)
            data = self._copy.read(-1 if end is None else end - start)
        if end is not None and len(data) != end - start:
            raise OSError(f"it is short, ending before byte {end}")
        return data

    def _run_pipe(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        command = self.address.removeprefix(PIPE)
        finished = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=copy, stderr=subprocess.PIPE)
        if finished.returncode:
            raise OSError(f"exit status {finished.returncode}, {finished.stderr.decode(errors='replace').strip()}")
        if self.size is not None and (received := copy.seek(0, 2)) < self.size:
            raise OSError(f"it is short, {received} bytes of {self.size}")
        return copy
