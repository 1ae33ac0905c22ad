"""The folder that `prepare` fills, and the receipts by which it tells its own files there from anyone else's."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voicegraft.corpus.shard_format import CATALOGUE_NAME, INDEX_RECORD, ShardSummary, index_name
from voicegraft.corpus.shard_writer import shard_name
from voicegraft.corpus.sharing import LOCK_NAME
from voicegraft.corpus.splitting import SPLITS
from voicegraft.corpus.stamps import Stamps
from voicegraft.errors import VoicegraftError
from voicegraft.files import encode_line, require_empty_folder, write_json

RECEIPTS_NAME = ".receipts"
RECEIPT_NAME = re.compile(r"(\w+)-(\d{6,})\.json")
SKIPPED_NAME = "skipped.txt"


class ShardKey(NamedTuple):
    """Names one shard of a job."""

    split: str  # empty if there are no splits
    number: int


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a finished shard was made from, and what came of it."""

    digest: str  # of its rows and the settings
    summary: ShardSummary | None  # None if every row was bad
    skipped: list[str]
    files: Stamps | None = None  # that its rows name; release 0.1.0 kept no stamps


class PreparedFolder:
    """The files of one `prepare` job. Nothing else in the folder, or below it, is ever touched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock_path = path / RECEIPTS_NAME / LOCK_NAME
        self.skipped_path = path / SKIPPED_NAME
        self._inputs_path = path / RECEIPTS_NAME / "inputs.json"

    def require_own_or_empty(self) -> None:
        try:
            require_empty_folder(self.path, ignored=[RECEIPTS_NAME])
        except VoicegraftError:
            if not self._inputs_path.is_file():  # looked at second, since another rank may be starting just now
                raise

    def claim(self, inputs: list[str]) -> None:
        """Notes whose job this is. Shards that were made from other input files are refused."""
        if self._inputs_path.exists() and _read_json(self._inputs_path) == inputs:
            return
        if any(receipt.summary for receipt in self.receipts()):
            raise self.refusal("an unfinished job for other input")
        write_json(self._inputs_path, inputs)

    def refusal(self, contents: str) -> VoicegraftError:
        return VoicegraftError(f"{self.path} already holds {contents}. Give --out a new or empty folder.")

    def shard_path(self, key: ShardKey) -> Path:
        return self.path / key.split / shard_name(key.number)

    def index_path(self, key: ShardKey) -> Path:
        return self.path / key.split / index_name(shard_name(key.number))

    def receipt_path(self, key: ShardKey) -> Path:
        return self.path / RECEIPTS_NAME / f"{key.split or 'all'}-{key.number:06d}.json"

    def catalogue_path(self, split: str) -> Path:
        return self.path / split / CATALOGUE_NAME

    def receipted_keys(self) -> list[ShardKey]:
        names = (RECEIPT_NAME.fullmatch(path.name) for path in (self.path / RECEIPTS_NAME).glob("*.json"))
        keys = (ShardKey("" if name[1] == "all" else name[1], int(name[2])) for name in names if name)
        return sorted(key for key in keys if key.split in ("", *SPLITS) or self.read_receipt(key))

    def receipts(self) -> Iterator[Receipt]:
        return filter(None, map(self.read_receipt, self.receipted_keys()))

    def read_receipt(self, key: ShardKey) -> Receipt | None:
        fields = _read_json(self.receipt_path(key))
        if not isinstance(fields, dict):
            return None
        try:
            summary = fields.pop("summary")
            return Receipt(summary=ShardSummary(**summary) if summary else None, **fields)
        except (KeyError, TypeError, ValueError):
            return None

    def write_receipt(self, key: ShardKey, receipt: Receipt) -> None:
        write_json(self.receipt_path(key), asdict(receipt))

    def is_whole(self, key: ShardKey, receipt: Receipt) -> bool:
        """Whether the shard has the size, and its index the checksum, that the receipt gives."""
        try:
            return not receipt.summary or (
                self.shard_path(key).stat().st_size == receipt.summary.size
                and zlib.crc32(self.index_path(key).read_bytes()) == receipt.summary.index_crc32
            )
        except OSError:
            return False

    def discard(self, key: ShardKey) -> None:
        """Deletes a shard if every sample in it is as its receipt says, and then the receipt."""
        receipt = self.read_receipt(key)
        if receipt and receipt.summary and self.is_whole(key, receipt):
            index = np.frombuffer(self.index_path(key).read_bytes(), dtype=INDEX_RECORD)
            with self.shard_path(key).open("rb") as tar:
                is_own = all(zlib.crc32(tar.read(size)) == crc32 for _, size, crc32 in index.tolist())
            if is_own:
                self.shard_path(key).unlink()
                self.index_path(key).unlink()
        self.receipt_path(key).unlink(missing_ok=True)

    def discard_skipped_list(self) -> None:
        """Deletes the list of skipped rows if it holds just what the receipts do."""
        if self.skipped_path.is_file():
            rows = (encode_line(row) for receipt in self.receipts() for row in receipt.skipped)
            if _count_lines(rows) == _count_lines([self.skipped_path.read_bytes()]) != Counter():
                self.skipped_path.unlink()


def _count_lines(texts: Iterable[bytes]) -> Counter[bytes]:
    return Counter(line for text in texts for line in text.splitlines())


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
