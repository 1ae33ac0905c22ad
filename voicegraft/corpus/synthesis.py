"""`synthesize`: row by row, so that a job can be killed, continued, and shared among processes.

Each row is noted in a journal when it is done. Whichever process finds all the rows there writes the manifest.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import islice, zip_longest
from pathlib import Path

from voicegraft.audio import is_signed_wav
from voicegraft.console import progress, say
from voicegraft.corpus.journal import DROPPED_NAME, MANIFEST_NAME, Entry, Journal
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Message, Record
from voicegraft.corpus.sharing import LOCK_NAME, JobLock, Share
from voicegraft.corpus.stamps import first_changed, first_newer, stamp
from voicegraft.corpus.voicing import VoicedMessage, Voicer
from voicegraft.errors import VoicegraftError
from voicegraft.files import remove_partials, require_empty_folder, require_replaceable

SIGNATURE = "voicegraft synthesize"


@dataclass(frozen=True, kw_only=True)
class SynthesisReport:
    """What the folder holds when a process of `synthesize` ends."""

    kept: int
    dropped: int
    manifest: str
    finished: bool  # False while other processes are still at work


@dataclass(frozen=True, kw_only=True)
class _Survey:
    """The state of a folder, compared with the input."""

    job: str  # a digest of all the rows and the settings
    done: bytearray  # for each row, whether nothing is left to do
    unsigned_row: int | None  # the one at which release 0.1.0, which signed no audio, may have been killed


@dataclass(kw_only=True)
class Synthesis:
    """One process of a `synthesize` job. `records` must give the same rows each time that it is called."""

    records: Callable[[], Iterable[Record | BadRow]]
    voicer: Voicer
    out: Path
    settings: str  # all that decides the result; a continued job must have the same
    share: Share = field(default_factory=Share)
    batch_size: int = 1  # rows that are completed together

    def __post_init__(self) -> None:
        self._journal = Journal(self.out)
        self._manifest = self.out / MANIFEST_NAME

    def run(self) -> SynthesisReport:
        try:
            require_empty_folder(self.out, ignored=[LOCK_NAME])
        except VoicegraftError:
            if not self._journal.path.is_file():  # looked at second, since another rank may be starting just now
                raise
        survey = self._survey()
        if all(survey.done) and self._journal.is_published:
            return self._report_published()
        with JobLock(self.out / LOCK_NAME, job=survey.job, share=self.share, guarded=self.out) as lock:
            survey = self._survey()  # another job may have ended since the look above
            with lock.exclusive():
                self._journal.reopen()
            todo = (
                (row, record)
                for row, record in enumerate(self.records())
                if self.share.owns(row) and not any(survey.done[row : row + 1])
            )
            for entry in progress(self._entries(todo, survey.unsigned_row), "Synthesizing"):
                with lock.exclusive():
                    self._journal.append(entry)
                if "dropped" in entry:
                    say(f"Dropped {entry['dropped']}")
            with lock.exclusive():
                return self._finish(len(survey.done))

    def _digest(self, record: Record | BadRow) -> str:
        described = repr((self.settings, replace(record, origin=""))).encode(errors="backslashreplace")
        return hashlib.sha256(described).hexdigest()[:16]

    def _survey(self) -> _Survey:
        job = hashlib.sha256()
        done = bytearray()
        unsigned_row = None
        for row, (record, entry) in enumerate(
            zip_longest(progress(self.records(), "Reading"), self._journal.entries())
        ):
            if record is None or (entry and entry["digest"] != self._digest(record)):
                raise self._refusal("speech for other input or options")
            job.update(self._digest(record).encode())
            if entry and "files" not in entry:
                unsigned_row = row + 1
                if newer := first_newer(record.files, than=self._journal.path):
                    raise self._refusal(f"speech for other input: {newer} has changed since it was made")
            done.append(self._is_done(entry))
        if unsigned_row and self._manifest.exists():
            unsigned_row = None
        return _Survey(job=job.hexdigest(), done=done, unsigned_row=unsigned_row)

    def _is_done(self, entry: Entry | None) -> bool:
        if entry is None:
            return False
        if changed := first_changed(entry.get("files", {})):
            if not changed.exists():  # perhaps on a disk that is not mounted, which must not cost the speech
                raise self._refusal(f"speech for other input: {changed} is gone")
            return False
        # Once there is a manifest, audio that is missing may have been weeded out on purpose.
        return self._manifest.exists() or all(path.is_file() for path in self._own_audio(entry.get("messages", [])))

    def _own_audio(self, messages: list[dict[str, object]]) -> Iterator[Path]:
        names = (Path(str(message["audio"])) for message in messages if message.get("audio"))
        return (self.out / name for name in names if not name.is_absolute())

    def _refusal(self, contents: str) -> VoicegraftError:
        return VoicegraftError(f"{self.out} already holds {contents}. Give --out a new folder.")

    def _entries(self, rows: Iterator[tuple[int, Record | BadRow]], unsigned_row: int | None) -> Iterator[Entry]:
        while batch := list(islice(rows, self.batch_size)):
            entries = [self._begin(row, record) for row, record in batch]
            usable = {
                row: record
                for (row, record), entry in zip(batch, entries, strict=True)
                if isinstance(record, Record) and "dropped" not in entry
            }
            outcomes = dict(zip(usable, self.voicer.complete(list(usable.values())), strict=True))
            for (row, record), entry in zip(batch, entries, strict=True):
                if isinstance(outcome := outcomes.get(row), BadField):
                    entry["dropped"] = str(BadRow(record.origin, str(outcome)))
                elif outcome:
                    entry["id"] = usable[row].id
                    self._save(entry, outcome, may_replace_unsigned=row == unsigned_row)
                yield entry

    def _begin(self, row: int, record: Record | BadRow) -> Entry:
        entry = Entry(digest=self._digest(record), row=row, files={str(path): stamp(path) for path in record.files})
        if isinstance(record, BadRow):
            entry["dropped"] = str(record)
        elif missing := [name for name, found in entry["files"].items() if found is None]:
            problem = BadField("audio", f"{missing[0]} does not exist, or cannot be read")
            entry["dropped"] = str(BadRow(record.origin, str(problem)))
        return entry

    def _save(self, entry: Entry, voiced: list[VoicedMessage], *, may_replace_unsigned: bool) -> None:
        row = entry["row"]
        entry["messages"] = [_manifest_fields(each.message) for each in voiced]
        for turn, each in enumerate(voiced):
            if each.audio:
                name = f"audio/{row // 1000:05d}/{row}-{turn}.wav"
                path = self.out / name
                if not may_replace_unsigned:
                    require_replaceable(path, lambda file: is_signed_wav(file, SIGNATURE), "as `synthesize` wrote it")
                each.audio.save_wav(path, signature=SIGNATURE)
                entry["messages"][turn]["audio"] = name

    def _finish(self, rows: int) -> SynthesisReport:
        kept = 0
        dropped = 0
        for entry in self._journal.entries():
            if entry and self._is_done(entry):
                kept += "dropped" not in entry
                dropped += "dropped" in entry
        if kept + dropped < rows:
            return SynthesisReport(kept=kept, dropped=dropped, manifest=str(self._manifest), finished=False)
        if not kept:
            if not (self.out / "audio").exists():  # so that other options may be tried in this folder
                self._journal.path.unlink(missing_ok=True)
            raise VoicegraftError("No dialogue was kept. The reasons are above.")
        remove_partials(self.out / "audio", "[0-9]*/[0-9]*-[0-9]*.wav")
        self._journal.publish()
        return self._report_published()

    def _report_published(self) -> SynthesisReport:
        """Counts the rows of the manifest as it stands, since people weed it by ear."""
        kept = 0
        with self._manifest.open("rb") as manifest:
            for number, line in enumerate(manifest, start=1):
                if line.strip():
                    self._require_audio(line, f"{self._manifest}, line {number}")
                    kept += 1
        dropped = sum(1 for _ in self._journal.lines_of(DROPPED_NAME))
        return SynthesisReport(kept=kept, dropped=dropped, manifest=str(self._manifest), finished=True)

    def _require_audio(self, line: bytes, place: str) -> None:
        try:
            missing = [path for path in self._own_audio(json.loads(line)["messages"]) if not path.is_file()]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise VoicegraftError(f"{place} is not a dialogue. Mend it, or delete the manifest.") from error
        if missing:
            raise VoicegraftError(
                f"{place} names {missing[0]}, which is gone. Remove that line, or delete the manifest and run the "
                "command again to have it spoken anew."
            )


def _manifest_fields(message: Message) -> dict[str, object]:
    written: dict[str, object] = {}
    for each in fields(message):
        value = getattr(message, each.name)
        if isinstance(value, AudioSource):
            value = value.whole_file
        if value:
            written[each.name] = str(value.resolve()) if isinstance(value, Path) else value
    return written
