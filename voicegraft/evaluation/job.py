"""`evaluate`: batch by batch, so that a job can be killed, continued, and shared among processes.

A scored batch leaves a file. Whichever process finds them all writes the results and the report.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from voicegraft.component import to_plain
from voicegraft.console import progress, say
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.corpus.sharing import JobLock, Share
from voicegraft.defaults import Match
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.judge import Judge
from voicegraft.evaluation.llm_judge import LLMJudge
from voicegraft.evaluation.matching import references_of, words_of
from voicegraft.evaluation.naturalness import NaturalnessPredictor
from voicegraft.evaluation.outputs import Outputs, Part, read_details, require_own_outputs
from voicegraft.evaluation.replying import Answered, Case, Skipped, answer, time_first_reply
from voicegraft.evaluation.report import write_report
from voicegraft.evaluation.scorer_files import require_published, write_scorer_files
from voicegraft.evaluation.scoring import Scorer, TurnResult, add_verdicts
from voicegraft.evaluation.statistics import summarise
from voicegraft.files import write_json
from voicegraft.generation import ReplyOptions, SpeechModel
from voicegraft.pretrained import weights_fingerprint


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Dialogues of one source that are answered together."""

    shards: ShardSet
    offset: int  # how many dialogues the earlier sources give
    dialogues: range


@dataclass(kw_only=True)
class Evaluation:
    """One process of an `evaluate` job."""

    model: SpeechModel
    weights_checksum: str  # of the weights as saved, since a model may repack its own out of sight
    options: ReplyOptions
    judge: Judge
    data: list[ShardSet]
    match: Match | None = None
    limit: int | None = None  # for each of `data`
    batch_size: int = 16
    timed: int = 8
    codec_setup: str | None = None  # how the user set up the codec's decoder, if they did
    llm_judge: LLMJudge | None = None
    predictor: NaturalnessPredictor | None = None
    replies_for: str | None = None  # the form in which to write the replies for a set's own scorer
    share: Share = field(default_factory=Share)

    def __post_init__(self) -> None:
        self._reader = lru_cache(maxsize=1)(ShardReader)  # a shard that comes through a pipe is copied only once
        if self.settings["match"] not in get_args(Match):
            raise VoicegraftError(f"The model's test_match, {self.settings['match']!r}, is unknown. Give --match.")

    @cached_property
    def settings(self) -> dict[str, Any]:
        model = self.model
        judge = self.judge
        return {
            "model": model.card.to_plain() | {"weights": weights_fingerprint(model.network)},
            "data": {
                "location": ", ".join(shards.location for shards in self.data),
                "fingerprint": ", ".join(shards.fingerprint for shards in self.data),
                "dialogues": sum(len(batch.dialogues) for batch in self._batches),
            },
            "reply": asdict(self.options),
            "judge": {
                "name": judge.model.name_or_path,
                "weights": weights_fingerprint(judge.model),
                "language": judge.language,
                "device": model.device.type,
                "dtype": str(judge.model.dtype),
                "normaliser": judge.normalise.name,
            },
            "llm_judge": self.llm_judge and self.llm_judge.settings,
            "naturalness": self.predictor and to_plain(self.predictor),
            "match": self.match or model.card.test_match,
            "match_of_listed_answers": self.match or "contains",
            "dtype": str(next(model.network.parameters()).dtype),
            "batch_size": self.batch_size,
            "timed": self.timed,
            "versions": {package: version(package) for package in ("voicegraft", "torch", "transformers")},
        }

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.settings).encode()).hexdigest()[:8]

    @cached_property
    def _checksums(self) -> dict[str, str | None]:
        """What decides the results but escapes `settings`, whose fingerprints only sample the weights."""
        return {
            "model": self.weights_checksum,
            "judge": checksum(self.judge.model.parameters()),
            "codec": self.codec_setup,
        }

    @cached_property
    def _batches(self) -> list[Batch]:
        batches = []
        offset = 0
        for shards in self.data:
            taken = range(shards.dialogues)[: self.limit]
            for first in taken[:: self.batch_size]:
                batches.append(Batch(shards=shards, offset=offset, dialogues=taken[first : first + self.batch_size]))
            offset += len(taken)
        return batches

    def run(self, out: Path) -> dict[str, Any]:
        """Returns the summary, or nothing if another process is still at work or is the one to report it."""
        require_own_outputs(out)
        outputs = Outputs(out, self.digest)
        if earlier := self._earlier(outputs):
            say(f"{out} already holds this evaluation. Delete it to score again.")
            return self._with_files(earlier["summary"], earlier["samples"], outputs) if self.share.owns(0) else {}
        own = [number for number in range(len(self._batches)) if self.share.owns(number)]
        if not own:
            return {}
        if self.replies_for:  # before the slow part
            self._require_published_sets()
        with JobLock(outputs.lock, job=repr(self._checksums), share=self.share, guarded=out) as lock:
            todo = [number for number in own if not outputs.read_part(number, self._checksums)]
            if len(todo) < len(own):
                say(f"Continuing: {len(own) - len(todo)} of {len(own)} batches are already scored.")
            scorer = Scorer(
                self.model,
                self.judge,
                speaker=self.model.conversation(self.options).speaker,
                match=self.settings["match"],
                listed_match=self.settings["match_of_listed_answers"],
                audio_folder=outputs.audio,
                predictor=self.predictor,
                floors=self._earlier_floors(out.parent),
            )
            for number in progress(todo, "Evaluating", len(todo)):
                outputs.write_part(number, self._score(scorer, list(self._cases(self._batches[number]))))
            with lock.exclusive():  # so that of ranks which finish at once, only one finds the parts
                parts = [outputs.read_part(number, self._checksums) for number in range(len(self._batches))]
                if not all(parts):
                    return {}
                summary = self._publish(list(filter(None, parts)), outputs)
                outputs.remove_parts(len(parts))
                return summary

    def _require_published_sets(self) -> None:
        """Looks at the first turn of each source."""
        for batch in self._batches:
            if batch.dialogues.start == 0:
                case = next(self._cases(batch))
                _, reply = case.dialogue.exchanges[0]
                require_published(reply.published, case.source)

    @property
    def _settings_as_saved(self) -> dict[str, Any]:
        """The settings as they would be read back from this evaluation's file, to compare with another's."""
        return json.loads(json.dumps(self.settings | {"checksums": self._checksums}))

    def _earlier(self, outputs: Outputs) -> dict[str, Any] | None:
        details = read_details(outputs.details)
        if not details or not outputs.report.is_file() or not outputs.has_audio(details["samples"]):
            return None
        return details if details["settings"] == self._settings_as_saved else None

    def _earlier_floors(self, folder: Path) -> dict[tuple[int, int], str]:
        """Returns the references' transcripts from an evaluation in `folder` that would have made the same ones."""

        def deciding(settings: dict[str, Any]) -> list[Any]:
            checksums = settings.get("checksums", {})
            voices = (settings["reply"].get("speaker"), settings["model"].get("network", {}).get("speakers"))
            decoder = (settings["model"].get("codec"), checksums.get("codec"), *voices)
            return [settings["data"], settings["judge"], checksums.get("judge"), *decoder]

        wanted = deciding(self._settings_as_saved)
        for details in filter(None, map(read_details, sorted(folder.glob("*.json")))):
            if deciding(details["settings"]) == wanted:
                heard = (each for each in details["samples"] if each["reference_heard"] is not None)
                return {(each["dialogue"], each["turn"]): each["reference_heard"] for each in heard}
        return {}

    def _with_files(self, summary: dict[str, Any], samples: list[dict[str, Any]], outputs: Outputs) -> dict[str, Any]:
        files: dict[str, Any] = {"details": str(outputs.details), "report": str(outputs.report)}
        if self.replies_for:
            files["replies"] = write_scorer_files(self.replies_for, samples, outputs.replies)
        return summary | files

    def _cases(self, batch: Batch) -> Iterator[Case]:
        shards = batch.shards
        is_one_folder = len({shard.folder for shard in shards.shards}) == 1
        start = 0
        for shard in shards.shards:
            first = max(batch.dialogues.start - start, 0)
            stop = min(batch.dialogues.stop - start, shard.summary.dialogues)
            source = shards.location if is_one_folder else shard.folder.address("")
            samples = self._reader(shard).read(first, stop) if first < stop else []
            for number, sample in enumerate(samples, start + first):
                dialogue = sample.decode()
                if any(turn.tokens is not None for turn in dialogue.turns):
                    self.model.codec_identity.require_same(shards.codec, "the model", shards.location)
                yield Case(number=batch.offset + number, source=source, dialogue=dialogue)
            start += shard.summary.dialogues

    def _unscorable(self, case: Case) -> Skipped | None:
        for _, reply in case.dialogue.exchanges:
            references = references_of(reply.answers, reply.content)
            if references and not any(words_of(each, self.judge.normalise) for each in references):
                return Skipped(
                    id=case.dialogue.id, turn=1, reason="nothing is left of a reference once it is normalised"
                )
        return None

    def _score(self, scorer: Scorer, cases: list[Case]) -> Part:
        refusals = [self._unscorable(case) for case in cases]
        usable = [case for case, refusal in zip(cases, refusals, strict=True) if not refusal]
        outcomes = [*filter(None, refusals), *answer(self.model, self.options, usable)]
        answers = [each for each in outcomes if isinstance(each, Answered)]
        results = scorer.score(answers)
        if self.llm_judge:
            add_verdicts(results, self.llm_judge)
        timed = [
            (each.case.dialogue, result)
            for each, result in zip(answers, results, strict=True)
            if each.turn == 1 and each.case.number < self.timed
        ]
        for dialogue, result in timed[:1] + timed:  # the first one twice, so that no figure includes warming up
            result.counts |= time_first_reply(self.model, self.options, dialogue)
        return {
            "samples": [asdict(each) for each in sorted(results, key=lambda each: (each.dialogue, each.turn))],
            "skipped": [asdict(each) for each in outcomes if isinstance(each, Skipped)],
            "checksums": self._checksums,
        }

    def _publish(self, parts: list[Part], outputs: Outputs) -> dict[str, Any]:
        samples = [sample for part in parts for sample in part["samples"]]
        skipped = [dialogue for part in parts for dialogue in part["skipped"]]
        for reason, count in Counter(each["reason"] for each in skipped).items():
            say(f"Skipped {count} dialogues: {reason}.")
        if not samples:
            raise VoicegraftError(f"This model can take none of the dialogues in {self.settings['data']['location']}.")
        results = [TurnResult(**sample) for sample in samples]
        summary = summarise(results) | {"skipped": len(skipped)}
        settings = self.settings | {"checksums": self._checksums}
        require_own_outputs(outputs.details)  # again, since hours may have passed
        write_report(outputs.report, summary, settings, results)
        write_json(outputs.details, {"summary": summary, "settings": settings, "samples": samples, "skipped": skipped})
        return self._with_files(summary, samples, outputs)


def checksum(weights: Iterable[Tensor]) -> str:
    """Returns a hash of every bit of the weights."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
