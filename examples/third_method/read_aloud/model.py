"""The network, the card and the decoding loop. None of it needs Lightning, so neither does an export."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import UnusableSample
from voicegraft.generation import Conversation, ModelCard, ReplyOptions, SpeechModel
from voicegraft.generation.draft import Draft, SpeechDraft, TextDraft
from voicegraft.generation.scheduler import Call, Decoding
from voicegraft.kernels.attention import Spans
from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.kernels.decode_cache import KeyValues, Steps
from voicegraft.models.speech_output import SpeechOutput, SpeechTargets
from voicegraft.models.transformer import Transformer, TransformerShape
from voicegraft.speech_codecs import CodecIdentity

START = 256  # the ids below it are the text's bytes
FIRST_SPEECH_ID = START + 1


class ReadAloudNetwork(nn.Module):
    """Models p(speech token t | text, speech tokens before t) over the sequence `bytes, START, speech tokens`."""

    def __init__(self, codec: CodecIdentity, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(FIRST_SPEECH_ID + codec.vocabulary, width)
        self.transformer = Transformer(width, TransformerShape(layers=layers, head_width=16))
        self.output = SpeechOutput(width, codec.codebooks, codec.codebook_size)

    def forward(self, ids: Tensor, lengths: list[int], predicting: Tensor, targets: SpeechTargets) -> TokenScores:
        """`ids` is [positions], flat over samples of these lengths. `predicting` indexes those with a target."""
        states = self.transformer(self.embedding(ids), Spans(lengths, ids.device))
        return self.output(states[predicting], targets)


@dataclass(frozen=True, kw_only=True)
class ReadAloudCard(ModelCard):
    """Holds what `new_model` needs. Checkpoints and exports name this class, which is how they find the method."""

    width: int
    layers: int

    def new_model(self) -> "ReadAloudModel":
        return ReadAloudModel(self, ReadAloudNetwork(self.codec, self.width, self.layers))


class ReadAloudModel(SpeechModel):
    """Runs the network's steps for any number of conversations at once."""

    network: ReadAloudNetwork

    def __init__(self, card: ReadAloudCard, network: ReadAloudNetwork) -> None:
        super().__init__(card)
        self.network = network

    def conversation(self, options: ReplyOptions | None = None) -> "ReadAloudConversation":
        return ReadAloudConversation(self, options or ReplyOptions())

    def step(self, caches: Sequence[KeyValues], ids: Sequence[list[int]], spoken: Sequence[int]) -> list[Tensor]:
        """Appends ids to each cache, and returns the logits of the speech token that follows `spoken` others."""
        scope = Steps(caches, [len(own) for own in ids], self.device)
        flat = torch.tensor([token for own in ids for token in own], device=self.device)
        states = self.network.transformer(self.network.embedding(flat), scope)
        return self.network.output.logits(scope.last(states), spoken)


class ReadAloudConversation(Conversation):
    """Replies to each turn with the turn's own words, aloud."""

    model: ReadAloudModel

    def start_reply(self, user: Turn) -> tuple[Draft, Decoding]:
        if user.as_text is None:
            raise UnusableSample("this model reads text aloud, and a user turn has none")
        text = TextDraft.given(list(user.as_text.encode()))
        draft = Draft(self.new_speech(self.model.network.output), lambda ids: bytes(ids).decode())
        draft.texts.append(text)
        draft.speech.text_ended(len(text.tokens))
        return draft, self._speak([*text.tokens, START], draft.speech)

    def _speak(self, ids: list[int], speech: SpeechDraft) -> Decoding:
        cache = KeyValues()
        while not speech.stop_reason:
            speech.extend((yield Call(self.model.step, (cache, ids, len(speech.tokens)))))
            ids = [FIRST_SPEECH_ID + token for token in speech.tokens[-1:]]
