"""The row layout and the LightningModule."""

from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from read_aloud.model import FIRST_SPEECH_ID, START, ReadAloudCard, ReadAloudModel, ReadAloudNetwork
from voicegraft.callbacks import Stage
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.datamodules import Batch, Encoding, Row, RowLayout, Size
from voicegraft.errors import UnusableSample
from voicegraft.lightning_modules import Scores, SpeechModule
from voicegraft.models.speech_output import SpeechTargets
from voicegraft.speech_codecs import CodecIdentity


class Reading(NamedTuple):
    """One sample. The last `len(targets)` of its ids each predict one target."""

    ids: list[int]
    targets: list[int]


@dataclass(frozen=True, kw_only=True)
class ReadAloudBatch(Batch):
    """Holds the arguments of the network's `forward`."""

    ids: Tensor
    lengths: list[int]
    predicting: Tensor
    targets: SpeechTargets


class ReadAloudLayout(RowLayout):
    """Takes the text and the speech of each dialogue's last reply."""

    def __init__(self, codec: CodecIdentity) -> None:
        self.codec = codec

    def encode(self, dialogue: Dialogue, stage: Stage, random: Random) -> Encoding:
        reply = dialogue.turns[-1]
        if reply.tokens is None or not reply.content:
            raise UnusableSample("the last reply has no speech")
        speech = reply.tokens.tolist()
        ids = [*reply.content.encode(), START, *(FIRST_SPEECH_ID + token for token in speech)]
        targets = [*speech, self.codec.vocabulary]  # the id after the codec's last ends the speech
        size = Size(positions=len(ids), audio_steps=len(targets))
        return Encoding(size=size, size_as_later_turn=None, term_counts=(len(targets),), content=Reading(ids, targets))

    def collate(self, rows: list[Row]) -> ReadAloudBatch:
        # A rank with no rows runs the network all the same, on positions with no target.
        readings = [example.encoding.content for row in rows for (example,) in row] or [Reading([START, START], [])]
        ids: list[int] = []
        predicting: list[int] = []
        samples: list[int] = []
        for number, reading in enumerate(readings):
            ids += reading.ids
            predicting += range(len(ids) - len(reading.targets), len(ids))
            samples += [number] * len(reading.targets)
        targets = torch.tensor([token for reading in readings for token in reading.targets], dtype=torch.long)
        return ReadAloudBatch(
            **self.provenance(rows),
            target_terms=torch.zeros_like(targets),
            target_samples=torch.tensor(samples, dtype=torch.long),
            ids=torch.tensor(ids),
            lengths=[len(reading.ids) for reading in readings],
            predicting=torch.tensor(predicting, dtype=torch.long),
            targets=SpeechTargets.of(targets, self.codec.codebooks, self.codec.codebook_size),
        )


class ReadAloud(SpeechModule):
    """Trains on the mean cross-entropy of the speech tokens."""

    method = "read-aloud"
    network: ReadAloudNetwork

    def __init__(self, width: int = 64, layers: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.layers = layers

    @property
    def terms(self) -> dict[str, float]:
        return {"speech": 1.0}

    def new_network(self) -> ReadAloudNetwork:
        return ReadAloudNetwork(self.codec, self.width, self.layers)

    def new_layout(self) -> ReadAloudLayout:
        return ReadAloudLayout(self.codec)

    def score(self, batch: ReadAloudBatch) -> Scores:
        scores = self.network(batch.ids, batch.lengths, batch.predicting, batch.targets)
        return Scores(loss=scores.loss, weighted_loss=scores.loss, correct=scores.correct)

    def new_card(self) -> ReadAloudCard:
        return ReadAloudCard(codec=self.codec, width=self.width, layers=self.layers)

    def speech_model(self, card: ReadAloudCard, network: ReadAloudNetwork) -> ReadAloudModel:
        return ReadAloudModel(card, network)
