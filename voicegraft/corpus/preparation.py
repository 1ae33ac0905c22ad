"""`prepare`: shard by shard, so that a job can be killed, continued, and shared among processes.

A first pass over the input, which decodes no audio, deals the rows into shards and takes a digest of each. A finished
shard leaves a receipt with that digest. Whichever process finds all the receipts writes the catalogues.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voicegraft.audio import AudioFormat
from voicegraft.console import progress, say
from voicegraft.corpus.record_loading import RecordLoader
from voicegraft.corpus.records import BadRow, Record
from voicegraft.corpus.shard_format import CATALOGUE_NAME, ShardSummary, index_name
from voicegraft.corpus.shard_writer import DEFAULT_SHARD_SIZE, ShardWriter, shard_name, write_catalogue
from voicegraft.errors import VoicegraftError
from voicegraft.files import PARTIAL_SUFFIX, atomic_write, require_empty_folder, write_json
from voicegraft.seeding import seeded_random
from voicegraft.speech_codecs import Codec

SKIPPED_NAME, RECEIPTS = "skipped.txt", ".receipts"
ROWS_SHOWN, EARLY_VERDICT_ROWS = 10, 200


class ShardKey(NamedTuple):
    split: str  # empty if nothing is held out
    number: int


@dataclass(frozen=True)
class PrepareReport:
    dialogues: int
    skipped: int
    audio_seconds: float
    finished: bool  # False while other processes are still at work


@dataclass
class Preparation:
    records: Callable[[], Iterable[Record | BadRow]]
    inputs: list[str]  # say whose job an unfinished folder is
    out: Path
    codec: Codec
    audio_format: AudioFormat = "flac"
    shard_size: int = DEFAULT_SHARD_SIZE
    max_skipped: float = 0.05
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    rank: int = 0
    ranks: int = 1

    def run(self) -> PrepareReport:
        if min(self.val_fraction, self.test_fraction) < 0 or not self.val_fraction + self.test_fraction < 1:
            raise VoicegraftError("--val_fraction and --test_fraction must be 0 or more, and together below 1.")
        if not (self.out / RECEIPTS).is_dir():
            require_empty_folder(self.out)
        self._shown = 0
        self._digests, self._sizes = self._plan()
        self._claim_folder()
        own = list(self._digests)[self.rank :: self.ranks]
        if todo := {key for key in own if not self._receipt(key)}:
            if len(todo) < len(own):
                say(f"Continuing: {len(own) - len(todo)} of {len(own)} shards are already done.")
            self._write(todo)
        return self._finish()

    def _dealt(self) -> Iterator[tuple[ShardKey, Record | BadRow]]:
        counts: Counter[str] = Counter()
        for record in self.records():
            split = "train" if self.val_fraction or self.test_fraction else ""
            if split and isinstance(record, Record):  # by id, so that a sample keeps its split as the corpus grows
                draw = seeded_random("split", record.id).random()
                split = "test" if draw < self.test_fraction else "val" if 1 - draw <= self.val_fraction else "train"
            yield ShardKey(split, counts[split] // self.shard_size), record
            counts[split] += 1

    def _plan(self) -> tuple[dict[ShardKey, str], Counter[ShardKey]]:
        hashes: dict[ShardKey, Any] = {}
        sizes: Counter[ShardKey] = Counter()
        bad = 0
        for key, record in progress(self._dealt(), "Reading"):
            content = replace(record, origin="")
            hashes.setdefault(key, hashlib.sha256()).update(repr(content).encode(errors="backslashreplace"))
            sizes[key] += 1
            if isinstance(record, BadRow):
                bad += 1
                self._show(record)
        if not sizes:
            raise VoicegraftError(f"{', '.join(self.inputs)} holds no rows.")
        self._judge(bad, sizes.total())
        settings = repr((self.codec.identity.revision, self.codec.identity.vocabulary, self.audio_format)).encode()
        return {key: hashlib.sha256(settings + each.digest()).hexdigest() for key, each in hashes.items()}, sizes

    def _claim_folder(self) -> None:
        owner = self.out / RECEIPTS / "inputs.json"
        if finished := [*self.out.glob(CATALOGUE_NAME), *self.out.glob(f"*/{CATALOGUE_NAME}")]:
            receipts = list((self.out / RECEIPTS).glob("*-*.json"))
            ours = len(receipts) == len(self._digests) and all(map(self._receipt, self._digests))
        else:
            ours = not any(self.out.rglob("*.tar")) or (
                owner.exists() and json.loads(owner.read_bytes()) == self.inputs
            )
        if not ours:
            state = "other data, or data made with other options" if finished else "an unfinished job for other input"
            raise VoicegraftError(f"{self.out} already holds {state}. Give --out a new or empty folder.")
        write_json(owner, self.inputs)

    def _receipt_path(self, key: ShardKey) -> Path:
        return self.out / RECEIPTS / f"{key.split or 'all'}-{key.number:06d}.json"

    def _receipt(self, key: ShardKey) -> dict[str, Any] | None:
        try:
            receipt = json.loads(self._receipt_path(key).read_bytes())
            summary = receipt["summary"]
            whole = not summary or (self.out / key.split / summary["name"]).stat().st_size == summary["size"]
        except (OSError, ValueError):
            return None
        return receipt if whole and receipt["digest"] == self._digests[key] else None

    def _write(self, todo: set[ShardKey]) -> None:
        total = sum(self._sizes[key] for key in todo)
        rows = ((key, record) for key, record in self._dealt() if key in todo)
        with ExitStack() as open_writers:
            jobs: dict[ShardKey, _ShardJob] = {}
            bad = 0
            for seen, (key, record) in enumerate(progress(rows, "Preparing", total), start=1):
                if key not in jobs:
                    jobs[key] = open_writers.enter_context(_ShardJob(self, key))
                if problem := jobs[key].add(record):
                    bad += 1
                    if problem is not record:
                        self._show(problem)
                    if bad == seen == EARLY_VERDICT_ROWS and key.number < self.ranks:  # as with a wrong --root
                        self._judge(bad, seen)
                if jobs[key].rows == self._sizes[key]:
                    receipt = jobs.pop(key).finish()
                    write_json(self._receipt_path(key), {"digest": self._digests[key], **receipt})
            if jobs:
                raise VoicegraftError("The input changed while it was being read. Run the command again.")

    def _finish(self) -> PrepareReport:
        summaries: dict[str, list[ShardSummary]] = {key.split: [] for key in self._digests}
        skipped: dict[ShardKey, int] = {}
        for key in self._digests:
            if receipt := self._receipt(key):
                summaries[key.split] += [ShardSummary(**receipt["summary"])] if receipt["summary"] else []
                skipped[key] = len(receipt["skipped"])
        shards = [shard for part in summaries.values() for shard in part]
        seconds, finished = round(sum(shard.audio_seconds for shard in shards), 3), len(skipped) == len(self._digests)
        report = PrepareReport(sum(shard.dialogues for shard in shards), sum(skipped.values()), seconds, finished)
        if not finished:
            return report
        (self.out / SKIPPED_NAME).unlink(missing_ok=True)
        if spoilt := [key for key, count in skipped.items() if count]:
            with (
                atomic_write(self.out / SKIPPED_NAME) as partial,
                partial.open("w", encoding="utf-8", errors="replace") as file,
            ):
                file.writelines(f"{row}\n" for key in spoilt for row in (self._receipt(key) or {}).get("skipped", ()))
            say(f"The {report.skipped} skipped rows are listed in {self.out / SKIPPED_NAME}.")
        try:
            self._judge(report.skipped, self._sizes.total())
        except VoicegraftError:
            for key in spoilt:  # so that these rows are tried again once their files are mended
                self._receipt_path(key).unlink(missing_ok=True)
            raise
        self._publish(summaries)
        return report

    def _publish(self, summaries: dict[str, list[ShardSummary]]) -> None:
        """Drops what an earlier try with other rows left behind, and writes the catalogues."""
        kept = {self.out / split / shard.name for split, shards in summaries.items() for shard in shards}
        for stale in set(self.out.rglob("shard-*.tar")) - kept:
            stale.unlink(missing_ok=True)
            stale.with_name(index_name(stale.name)).unlink(missing_ok=True)
        for stale in set((self.out / RECEIPTS).glob("*-*.json")) - set(map(self._receipt_path, self._digests)):
            stale.unlink(missing_ok=True)
        for split, shards in summaries.items():
            if shards:
                write_catalogue(self.out / split, self.codec.identity, shards)
        for split, fraction in (("val", self.val_fraction), ("test", self.test_fraction)):
            if fraction and not summaries.get(split):
                say(f"No row fell into the {split} split. Raise --{split}_fraction for so small a corpus.")

    def _show(self, row: BadRow) -> None:
        self._shown += 1
        if self._shown <= ROWS_SHOWN:
            say(f"Bad row: {row}")

    def _judge(self, bad: int, rows: int) -> None:
        if bad > self.max_skipped * rows or bad == rows:
            raise VoicegraftError(
                f"{bad} of {rows} rows are bad. Fix them, check --root, or raise --max_skipped from "
                f"{self.max_skipped}; then run the command again."
            )


class _ShardJob(ExitStack):
    def __init__(self, job: Preparation, key: ShardKey) -> None:
        super().__init__()
        self._folder, self._number, self._codec = job.out / key.split, key.number, job.codec
        self._loader = RecordLoader(job.codec, job.audio_format)
        self._writer: ShardWriter | None = None
        self._skipped: list[str] = []
        self.rows = 0
        for leftover in self._folder.glob(f"{Path(shard_name(key.number)).stem}.*{PARTIAL_SUFFIX}"):
            leftover.unlink()

    def add(self, record: Record | BadRow) -> BadRow | None:
        self.rows += 1
        problem = record if isinstance(record, BadRow) else self._loader.add(record)
        if problem:
            self._skipped.append(str(problem))
        elif self._loader.is_full:
            self._flush()
        return problem

    def _flush(self) -> None:
        for dialogue in self._loader.flush():
            self._writer = self._writer or self.enter_context(
                ShardWriter(self._folder, self._number, self._codec.identity)
            )
            self._writer.add(dialogue)

    def finish(self) -> dict[str, Any]:
        self._flush()
        receipt = {"summary": self._writer and asdict(self._writer.finish()), "skipped": self._skipped}
        del self._loader, self._writer
        self.close()
        return receipt
