"""`index`: tar by tar, so that a job can be killed, continued, and shared among processes.

Each tar is read once, by one process, which leaves its index and a receipt. Whichever process finds all the receipts
writes the catalogue.
"""

import hashlib
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from voicegraft.console import say
from voicegraft.corpus import trust
from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.corpus.index_format import IndexedCatalogue
from voicegraft.corpus.index_receipts import IndexedFolder, TarReceipt
from voicegraft.corpus.record_loading import TokenRange
from voicegraft.corpus.records import BadRow
from voicegraft.corpus.sharing import JobLock, Share
from voicegraft.corpus.storage import version_of, with_retries
from voicegraft.corpus.tar_listing import ListedTar, list_tars
from voicegraft.corpus.tar_samples import SampleReader
from voicegraft.corpus.tar_scanning import TarScan, count_kind
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.speech_codecs import CodecIdentity

BAD_ROWS_SHOWN = 5
DIALOGUES_SHOWN = 3
EARLY_VERDICT_ROWS = 200


@dataclass(kw_only=True)
class IndexReport:
    """What the folder holds when a process of `index` ends."""

    dialogues: int = 0
    skipped: int = 0
    audio_seconds: float = 0.0
    tars: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    finished: bool = False  # False while other processes are at work; the counts are then this process's own


@dataclass(kw_only=True)
class Indexing:
    """One process of an `index` job."""

    inputs: Sequence[str]
    out: Path
    codec: CodecIdentity
    codec_is_named: bool = True
    reader: SampleReader = field(default_factory=SampleReader)
    max_skipped: float = 0.05
    retries: int = 3
    share: Share = field(default_factory=Share)

    def __post_init__(self) -> None:
        require_range("--max_skipped", self.max_skipped, most=1)
        self._tars = list_tars(self.inputs, self.out, self.retries)
        self._folder = IndexedFolder(self.out, self._tars)
        codec = (self.codec.revision, self.codec.codebooks, self.codec.codebook_size, self.codec.frame_rate)
        reading = (self.reader.task, sorted(self.reader.columns.items()), self.reader.encoding)
        self._settings = hashlib.sha256(repr((codec, reading)).encode()).hexdigest()
        self._examples: list[Dialogue] = []
        self._bad_rows = 0
        self._token_range = TokenRange(self.codec)

    def run(self) -> IndexReport:
        folder = self._folder
        folder.require_own_or_empty()
        published = folder.published()
        if published and (published.codec != self.codec or published.reader != self.reader):
            raise folder.refusal("an index that was made with other options")
        job = repr((self._settings, [tar.address for tar in self._tars]))
        with JobLock(folder.lock_path, job=job, share=self.share, guarded=self.out) as lock:
            with lock.exclusive():
                folder.claim()
            own = self._own_tars()
            kept = sum(not self._index(tar, is_published=bool(published)) for tar in own)
            if kept:
                say(f"{kept} of {len(own)} tars were already indexed.")
            with lock.exclusive():
                report = self._finish(own)
        for dialogue in self._examples:
            say("\n  ".join([f"Read {dialogue.id!r} as:", *map(self._describe, dialogue.turns)]))
        return report

    def _own_tars(self) -> list[ListedTar]:
        own = self.share.balanced({tar.number: tar.size or 1 for tar in self._tars})
        return [tar for tar in self._tars if tar.number in own]

    def _index(self, tar: ListedTar, *, is_published: bool) -> bool:
        """Returns whether the tar had to be read. In a finished job, one without a version is read to find changes."""
        version = with_retries(lambda: version_of(tar.source), tar.source, self.retries)
        old = self._sound_receipt(tar)
        if old and old.version == version and (version or not is_published):
            return False
        receipt, index = with_retries(lambda: self._scan(tar, version), tar.source, self.retries)
        if old and old.summary != receipt.summary:
            say(f"{tar.source} has changed since it was indexed, and was read again.")
        self._folder.store(tar, receipt, index)
        return True

    def _scan(self, tar: ListedTar, version: str | None) -> tuple[TarReceipt, bytes]:
        scan = TarScan(
            tar=tar,
            reader=self.reader,
            codec=self.codec,
            codec_is_named=self.codec_is_named,
            token_range=self._token_range,
            watch=self._watch,
        )
        summary = scan.run()
        self._token_range.require_plausible()
        if not summary and not scan.skipped:
            say(f"{tar.source} holds no samples.")
        receipt = TarReceipt(
            settings=self._settings,
            version=version,
            summary=summary,
            skipped=scan.skipped,
            passed_over=dict(scan.passed_over),
        )
        return receipt, scan.index.to_bytes()

    def _watch(self, row: Dialogue | BadRow) -> None:
        if isinstance(row, Dialogue):
            self._examples = [*self._examples, row][:DIALOGUES_SHOWN]
            return
        self._bad_rows += 1
        if self._bad_rows <= BAD_ROWS_SHOWN:
            say(f"Bad sample: {row}")
        if self._bad_rows == EARLY_VERDICT_ROWS and not self._examples and self.max_skipped < 1:
            raise self._too_many_bad(f"The first {EARLY_VERDICT_ROWS}", str(row))

    def _sound_receipt(self, tar: ListedTar) -> TarReceipt | None:
        receipt = self._folder.receipt(tar)
        is_sound = receipt and receipt.settings == self._settings and self._folder.is_whole(tar, receipt)
        return receipt if is_sound else None

    def _receipts(self, tars: Sequence[ListedTar]) -> Iterator[TarReceipt]:
        return filter(None, map(self._folder.receipt, tars))

    def _finish(self, own: Sequence[ListedTar]) -> IndexReport:
        if not all(map(self._folder.has_receipt, self._tars)) or not all(map(self._sound_receipt, self._tars)):
            return self._report(own)
        report = replace(self._report(self._tars), finished=True)
        samples = report.dialogues + report.skipped
        if not samples:
            raise VoicegraftError(f"{', '.join(self.inputs[:3])} holds no samples.")
        if report.dialogues:  # a job that could read nothing leaves the folder empty, for `prepare` to take
            self._folder.write_skipped(self._skipped_rows)
        if report.dialogues and report.skipped:
            say(f"The {report.skipped} skipped samples are listed in {self._folder.skipped_path}.")
        if report.skipped > self.max_skipped * samples or not report.dialogues:
            for tar in self._tars:  # those without a version are read again next time, in case they were mended
                if (receipt := self._folder.receipt(tar)) and receipt.skipped and not receipt.version:
                    self._folder.write_receipt(tar, replace(receipt, settings=""))
            raise self._too_many_bad(f"{report.skipped} of {samples}", next(self._skipped_rows()))
        shards = tuple(receipt.summary for receipt in self._receipts(self._tars) if receipt.summary)
        catalogue = IndexedCatalogue(self.codec, shards, self.reader)
        trust.remember(catalogue.addresses, self.out.resolve())
        self._folder.publish(catalogue)
        return report

    def _skipped_rows(self) -> Iterator[str]:
        return (row for receipt in self._receipts(self._tars) for row in receipt.skipped)

    def _report(self, tars: Sequence[ListedTar]) -> IndexReport:
        report = IndexReport(tars=len(tars))
        for receipt in self._receipts(tars):
            report.skipped += len(receipt.skipped)
            if receipt.summary:
                report.dialogues += receipt.summary.dialogues
                report.audio_seconds = round(report.audio_seconds + receipt.summary.audio_seconds, 3)
            for kind, number in receipt.passed_over.items():
                count_kind(report.passed_over, kind, number)
        return report

    def _too_many_bad(self, share: str, example: str) -> VoicegraftError:
        return VoicegraftError(
            f"{share} samples are bad, such as {example}. Mend the cause, or raise --max_skipped from "
            f"{self.max_skipped}; then run the command again."
        )

    def _describe(self, turn: Turn) -> str:
        parts = [f"{turn.role}:"]
        if turn.content:
            parts.append(repr(textwrap.shorten(turn.content, 80)))
        if turn.clip:
            parts.append(f"[{turn.clip.seconds:.2f} s of audio]")
        if turn.transcript:
            parts.append(f"[transcript {textwrap.shorten(turn.transcript, 80)!r}]")
        if turn.tokens is not None:
            parts.append(f"[{len(turn.tokens) / self.codec.token_rate:.2f} s of tokens]")
        return " ".join(parts)
