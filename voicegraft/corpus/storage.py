"""Byte ranges and streams from folders, fsspec URLs and `pipe:` commands, with bounded retries."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO, TypeVar

import fsspec

from voicegraft import signals
from voicegraft.console import say
from voicegraft.corpus.shard_format import SHARD_NAME
from voicegraft.errors import PassingFault, VoicegraftError

T = TypeVar("T")
PIPE = "pipe:"
HTTP = ("http://", "https://")
HTTP_SILENCE_SECONDS = 300
VERSION_FIELDS = ("mtime", "created", "ETag", "etag", "Last-Modified", "LastModified", "generation")
PACKAGED = "packaged:"
PACKAGED_ROOT = Path(__file__).parent.parent / "demo_corpus"
QUICK_RETRIES = 3
OUTAGE_RETRIES = 22  # their pauses add up to 5 minutes
LONGEST_PAUSE_SECONDS = 17
BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError, EOFError)


class StorageError(VoicegraftError):
    """A file that stayed unreadable or short through every retry."""


class StorageOutage(StorageError, PassingFault):
    """A store that stayed down through every retry."""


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


def is_local(address: str) -> bool:
    return "://" not in address and not address.startswith(PIPE)


def locate(address: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system of a path or URL, and the file's name there."""
    if is_local(address) and "::" in address:  # which fsspec would read as a chain of file systems
        return fsspec.filesystem("file"), address
    return fsspec.url_to_fs(address)


def with_retries(action: Callable[[], T], address: str, retries: int | None) -> T:
    """Repeats a read of `address` that failed for any reason but one of our own errors.

    If `retries` is None, their number depends on whether the cause looks like an outage.
    """
    tries = 0
    while True:
        tries += 1
        try:
            return action()
        except VoicegraftError:
            raise
        except ImportError as error:
            raise VoicegraftError(f"{address}: {error}") from error
        except Exception as error:  # each fsspec back end has exceptions of its own
            problem = "it does not exist" if isinstance(error, FileNotFoundError) else str(error) or repr(error)
            is_outage = _is_outage(error)
        usual = OUTAGE_RETRIES if is_outage else QUICK_RETRIES
        is_stopping = tries > QUICK_RETRIES and signals.received()
        if is_stopping or tries > (usual if retries is None else retries):
            failure = StorageOutage if is_outage else StorageError
            raise failure(f"Cannot read {address} after {tries} tries: {problem}.")
        if tries == QUICK_RETRIES + 1:
            say(f"Waiting for {address}: {problem}.")
        time.sleep(min(0.25 * (2**tries - 1), LONGEST_PAUSE_SECONDS))


def _is_outage(error: Exception) -> bool:
    if isinstance(status := getattr(error, "status", None), int):  # an HTTP server's answer
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in BUSY_STATUSES
    return not isinstance(error, LASTING_ERRORS)


def version_of(address: str) -> str | None:
    """Returns a text that changes whenever a file does, if its storage has one. A command has none."""
    if address.startswith(PIPE):
        return None
    filesystem, path = locate(address)
    details = filesystem.info(path)
    marks = [str(details[name]) for name in VERSION_FIELDS if details.get(name)]
    return " ".join([str(details["size"]), *marks]) if marks else None


@contextmanager
def open_stream(address: str) -> Iterator[IO[bytes]]:
    """Opens a file to be read once from start to end, with no copy made."""
    if address.startswith(PIPE):
        with _command_output(address.removeprefix(PIPE)) as output:
            yield output
        return
    if address.startswith(HTTP):
        from aiohttp import ClientTimeout

        # One request serves the whole file, so it may take longer than aiohttp's 5 minutes.
        timeout = ClientTimeout(total=None, sock_connect=HTTP_SILENCE_SECONDS, sock_read=HTTP_SILENCE_SECONDS)
        filesystem, path = fsspec.url_to_fs(address, block_size=0, client_kwargs={"timeout": timeout})
    else:
        filesystem, path = locate(address)
    with filesystem.open(path, "rb") as file:
        yield file


@contextmanager
def _command_output(command: str) -> Iterator[IO[bytes]]:
    """A command that failed is reported instead of whatever its reader made of the missing output."""
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as shell,
    ):
        assert shell.stdout
        try:
            yield shell.stdout
        finally:
            if shell.stdout.read(1):  # the reader gave up
                shell.kill()
            elif shell.wait():
                errors.seek(0)
                raise _exit_error(shell.returncode, errors.read())


def _exit_error(status: int, errors: bytes) -> OSError:
    return OSError(f"exit status {status}, {errors.decode(errors='replace').strip()}")


class StoredFile:
    """Reads ranges of one file. A source that cannot seek is copied once to a nameless temporary file."""

    def __init__(self, address: str, size: int | None = None, retries: int | None = QUICK_RETRIES) -> None:
        self.address = address
        self.size = size
        self.retries = retries
        self._copy: IO[bytes] | None = None

    def read(self, start: int = 0, end: int | None = None, *, extra: int = 0) -> bytes:
        """Returns the bytes from `start` to `end`, by default the file's end, and up to `extra` more if it has them."""
        end = self.size if end is None else end
        return with_retries(lambda: self._read_once(start, end, extra), self.address, self.retries)

    def _read_once(self, start: int, end: int | None, extra: int) -> bytes:
        stop = None if end is None else end + extra
        copy = self._copy
        self._copy = None  # until it has proved good
        if copy is None and self.address.startswith(PIPE):
            copy = self._run_pipe()
        if copy is None:
            filesystem, path = locate(self.address)
            data = filesystem.cat_file(path) if stop is None else filesystem.cat_file(path, start=start, end=stop)
            if stop is not None and len(data) > stop - start:  # an HTTP server that ignores ranges sent it all
                copy = tempfile.TemporaryFile()  # noqa: SIM115
                copy.write(data)
        if copy is not None:
            copy.seek(start)
            data = copy.read(-1 if stop is None else stop - start)
        if end is not None and len(data) < end - start:
            raise EOFError(f"it is short, ending before byte {end}")
        self._copy = copy
        return data

    def _run_pipe(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        command = self.address.removeprefix(PIPE)
        finished = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=copy, stderr=subprocess.PIPE)
        if finished.returncode:
            raise _exit_error(finished.returncode, finished.stderr)
        if self.size is not None and (received := copy.seek(0, 2)) < self.size:
            raise EOFError(f"it is short, {received} bytes of {self.size}")
        return copy
