"""`evaluate`: batch by batch, so that a job can be killed, continued, and shared among processes.

A scored batch leaves a file. Whichever process finds them all writes the results and the report.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from voicegraft.console import progress, say
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.judge import Judge
from voicegraft.evaluation.measures import Match
from voicegraft.evaluation.replying import Answered, Case, Skipped, answer, time_first_reply
from voicegraft.evaluation.report import write_report
from voicegraft.evaluation.scoring import Scorer, TurnResult
from voicegraft.evaluation.statistics import summarise
from voicegraft.files import write_json
from voicegraft.generation import ReplyOptions, SpeechModel
from voicegraft.pretrained import weights_fingerprint

Batch = tuple[ShardSet, int, range]  # shards, the number of their first dialogue, and the dialogues to take


@dataclass
class Evaluation:
    model: SpeechModel
    options: ReplyOptions
    judge: Judge
    data: list[ShardSet]
    match: Match | None = None
    limit: int | None = None  # for each of `data`
    batch_size: int = 16
    timed: int = 8
    rank: int = 0
    ranks: int = 1

    @cached_property
    def settings(self) -> dict[str, Any]:
        model, judge = self.model, self.judge
        return {
            "model": model.card | {"weights": weights_fingerprint(model.network)},
            "data": {
                "location": ", ".join(shards.location for shards in self.data),
                "fingerprint": ", ".join(shards.fingerprint for shards in self.data),
                "dialogues": sum(len(taken) for _, _, taken in self._batches),
            },
            "reply": asdict(self.options),
            "judge": {
                "name": judge.model.name_or_path,
                "weights": weights_fingerprint(judge.model),
                "language": judge.language,
                "device": model.device.type,
            },
            "match": self.match or model.card.get("test_match", "exact"),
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
    def _batches(self) -> list[Batch]:
        batches, offset = [], 0
        for shards in self.data:
            taken = range(shards.dialogues)[: self.limit]
            batches += [(shards, offset, taken[first : first + self.batch_size]) for first in taken[:: self.batch_size]]
            offset += len(taken)
        return batches

    def run(self, out: Path) -> dict[str, Any]:
        """The summary, or nothing while other processes are still at work."""
        parts, audio = (out.with_name(f"{out.stem}.{self.digest}.{kind}") for kind in ("parts", "audio"))
        paths = [parts / f"{number}.json" for number in range(len(self._batches))]
        own = list(zip(paths, self._batches, strict=True))[self.rank :: self.ranks]
        todo = [(path, batch) for path, batch in own if not path.exists()]
        if len(todo) < len(own):
            say(f"Continuing: {len(own) - len(todo)} of {len(own)} batches are already scored.")
        scorer = Scorer(self.model, self.judge, self.settings["match"], self.settings["match_of_listed_answers"], audio)
        self._reader = lru_cache(maxsize=1)(ShardReader)  # a shard that comes through a pipe is copied only once
        for path, batch in progress(todo, "Evaluating", len(todo)):
            write_json(path, self._score(scorer, list(self._cases(batch))))
        try:
            scored = [json.loads(path.read_bytes()) for path in paths]
        except FileNotFoundError:
            return {}
        summary = self._publish(scored, out)
        try:
            paths[0].unlink()  # of ranks that finish at once, only one reports
        except FileNotFoundError:
            return {}
        shutil.rmtree(parts)
        return summary

    def _cases(self, batch: Batch) -> Iterator[Case]:
        shards, offset, taken = batch
        start, is_one_folder = 0, len({shard.folder for shard in shards.shards}) == 1
        for shard in shards.shards:
            first, stop = max(taken.start - start, 0), min(taken.stop - start, shard.summary.dialogues)
            samples = self._reader(shard).read(first, stop) if first < stop else []
            for number, sample in enumerate(samples, start + first):
                dialogue = sample.decode()
                if any(turn.tokens is not None for turn in dialogue.turns):
                    self.model.codec_identity.require_same(shards.codec, "the model", shards.location)
                yield Case(offset + number, shards.location if is_one_folder else shard.folder.address(""), dialogue)
            start += shard.summary.dialogues

    def _score(self, scorer: Scorer, cases: list[Case]) -> dict[str, Any]:
        outcomes = list(answer(self.model, self.options, cases))
        answers = [each for each in outcomes if isinstance(each, Answered)]
        results = scorer.score(answers)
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
        }

    def _publish(self, scored: list[dict[str, Any]], out: Path) -> dict[str, Any]:
        samples, skipped = ([each for part in scored for each in part[key]] for key in ("samples", "skipped"))
        for reason, count in Counter(each["reason"] for each in skipped).items():
            say(f"Skipped {count} dialogues: {reason}.")
        if not samples:
            raise VoicegraftError(f"This model can take none of the dialogues in {self.settings['data']['location']}.")
        results = [TurnResult(**sample) for sample in samples]
        summary, report = summarise(results) | {"skipped": len(skipped)}, out.with_name(f"{out.stem}.html")
        write_report(report, summary, self.settings, results)
        write_json(out, {"summary": summary, "settings": self.settings, "samples": samples, "skipped": skipped})
        return summary | {"details": str(out), "report": str(report)}
