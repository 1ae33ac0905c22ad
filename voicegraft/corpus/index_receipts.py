"""The folder that `index` fills, and the receipts by which it tells its own files there from anyone else's."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from voicegraft.corpus.index_format import IndexedCatalogue, IndexedTar, parse_catalogue
from voicegraft.corpus.receipts import RECEIPTS_NAME, SKIPPED_NAME
from voicegraft.corpus.shard_format import CATALOGUE_NAME, index_name
from voicegraft.corpus.sharing import LOCK_NAME
from voicegraft.corpus.tar_listing import ListedTar
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write, encode_line, remove_partials, require_empty_folder, write_json, write_lines


@dataclass(frozen=True, kw_only=True)
class TarReceipt:
    """How one tar was read, and what came of it."""

    settings: str  # a digest of the options
    version: str | None  # of the tar, if its storage has one
    summary: IndexedTar | None  # None if it has no good sample
    skipped: list[str]
    passed_over: dict[str, int]


class IndexedFolder:
    """The files of one `index` job. The folder may hold the tars too; nothing else in it is ever touched."""

    def __init__(self, path: Path, tars: Sequence[ListedTar]) -> None:
        self.path = path
        self.lock_path = path / RECEIPTS_NAME / LOCK_NAME
        self.catalogue_path = path / CATALOGUE_NAME
        self.skipped_path = path / SKIPPED_NAME
        self._tars = tars
        self._claim_path = path / RECEIPTS_NAME / "tars.json"
        self._skipped_checksum_path = path / RECEIPTS_NAME / "skipped.json"

    def require_own_or_empty(self) -> None:
        inside = f"{self.path.resolve()}/"
        try:
            if not any(tar.source.startswith(inside) for tar in self._tars):
                require_empty_folder(self.path, ignored=[RECEIPTS_NAME])
        except VoicegraftError:
            if not self._claim_path.is_file():  # looked at second, since another rank may be starting just now
                raise

    def published(self) -> IndexedCatalogue | None:
        """Returns the catalogue, if there is one. Any that `index` did not write here is refused."""
        if not os.path.lexists(self.catalogue_path):
            return None
        try:
            catalogue = parse_catalogue(self.catalogue_path.read_bytes(), str(self.catalogue_path))
        except VoicegraftError as error:
            raise VoicegraftError(f"{error} Move it away, or give another --out.") from error
        if not isinstance(catalogue, IndexedCatalogue) or not self._claim_path.is_file():
            raise self.refusal(f"a {CATALOGUE_NAME} that this command did not write")
        return catalogue

    def claim(self) -> None:
        """Notes which tars this job is for. An index of other tars is refused."""
        addresses = [tar.address for tar in self._tars]
        if _read_json(self._claim_path) == addresses:
            return
        receipts = map(_parse_receipt, (self.path / RECEIPTS_NAME).glob("tar-*.json"))
        if self.catalogue_path.exists() or any(receipt and receipt.summary for receipt in receipts):
            raise self.refusal("an index of other tars")
        for path in (self.path / RECEIPTS_NAME).glob("tar-*.json"):
            if _parse_receipt(path):
                path.unlink()
        write_json(self._claim_path, addresses)

    def refusal(self, contents: str) -> VoicegraftError:
        return VoicegraftError(f"{self.path} already holds {contents}. Give --out a new or empty folder.")

    def receipt(self, tar: ListedTar) -> TarReceipt | None:
        return _parse_receipt(self._receipt_path(tar))

    def has_receipt(self, tar: ListedTar) -> bool:
        return self._receipt_path(tar).exists()

    def is_whole(self, tar: ListedTar, receipt: TarReceipt) -> bool:
        """Whether the tar's index is the one that the receipt tells of."""
        try:
            return not receipt.summary or zlib.crc32(self._index_path(tar).read_bytes()) == receipt.summary.index_crc32
        except OSError:
            return False

    def write_receipt(self, tar: ListedTar, receipt: TarReceipt) -> None:
        write_json(self._receipt_path(tar), asdict(receipt))

    def store(self, tar: ListedTar, receipt: TarReceipt, index: bytes) -> None:
        """The receipt comes first, so that a killed job leaves no index that it cannot tell is its own."""
        old = self.receipt(tar)
        if old and old.summary and old.summary != receipt.summary and self.is_whole(tar, old):
            self._index_path(tar).unlink()
        if receipt != old:
            self.write_receipt(tar, receipt)
        if not self.is_whole(tar, receipt):
            with atomic_write(self._index_path(tar), overwrite=False) as partial:
                partial.write_bytes(index)

    def write_skipped(self, rows: Callable[[], Iterable[str]]) -> None:
        """Replaces the list that the job wrote last time, unless that was edited."""
        if self.skipped_path.is_file():
            with self.skipped_path.open("rb") as old:
                if _checksum(old) == _read_json(self._skipped_checksum_path):
                    self.skipped_path.unlink()
        if any(rows()):
            write_json(self._skipped_checksum_path, _checksum(map(encode_line, rows())))
            write_lines(self.skipped_path, rows(), overwrite=False)

    def publish(self, catalogue: IndexedCatalogue) -> None:
        """Call it last, so that a folder which has a catalogue is whole."""
        old = self.published()
        if old is None:  # later, a partial file may be that of a rank which is reading a changed tar
            for pattern in ("*.index", CATALOGUE_NAME, SKIPPED_NAME, f"{RECEIPTS_NAME}/*.json"):
                remove_partials(self.path, pattern)
        if old != catalogue:
            write_json(self.catalogue_path, catalogue.to_json())

    def _index_path(self, tar: ListedTar) -> Path:
        return self.path / index_name(tar.name)

    def _receipt_path(self, tar: ListedTar) -> Path:
        return self.path / RECEIPTS_NAME / f"tar-{tar.number:06d}.json"


def _parse_receipt(path: Path) -> TarReceipt | None:
    fields = _read_json(path)
    if not isinstance(fields, dict):
        return None
    try:
        summary = fields.pop("summary")
        return TarReceipt(summary=IndexedTar(**summary) if summary else None, **fields)
    except (KeyError, TypeError, ValueError):
        return None


def _checksum(lines: Iterable[bytes]) -> int:
    crc32 = 0
    for line in lines:
        crc32 = zlib.crc32(line, crc32)
    return crc32


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
