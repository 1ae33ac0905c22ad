"""DrVoice's Speech Refined Head (SRH): from one LLM state to the tokens of its group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import dropout

from voicegraft.errors import require_positive, require_probability
from voicegraft.kernels.attention import AttentionScope
from voicegraft.kernels.decode_cache import DecodeCache, KeyValues, LibraryStep
from voicegraft.models.scoped_lm import PretrainedDecoder
from voicegraft.models.speech_output import SpeechOutput
from voicegraft.models.transformer import INIT_STD, RMSNorm, Transformer, linear, normalise


@dataclass(frozen=True, kw_only=True)
class HeadInputs:
    """Ours: how the speech head weighs what it reads. The defaults are the paper's.

    Args:
        state_scale: A factor on the LLM's state.
        state_dropout: On the LLM's state, from which a head can learn a small corpus by heart.
        history_scale: A factor on the previous token's embedding.
        slot_embedding: Whether each place in a group has an embedding, beside its part of the state.
    """

    state_scale: float = 1.0
    state_dropout: float = 0.0
    history_scale: float = 1.0
    slot_embedding: bool = False

    def validate(self, key: str) -> None:
        """Refuses a value that is out of range, by its key in a recipe."""
        require_positive(f"{key}.state_scale", self.state_scale)
        require_probability(f"{key}.state_dropout", self.state_dropout)
        require_positive(f"{key}.history_scale", self.history_scale)


def hide_tokens(embeddings: Tensor, share: float, training: bool) -> Tensor:
    """In training, zeroes the whole embedding of so large a share of the tokens."""
    if not (training and share):
        return embeddings
    return embeddings * (torch.rand(embeddings.shape[:-1], device=embeddings.device) >= share)[..., None]


class SpeechRefinedHead(nn.Module):
    """Turns the LLM's state h_g, [LLM width], into the k speech tokens of group g, one token after another.

        c_(g,1..k) = split(norm(h_g)) + text_projection(norm(text_g)) + voice        [k, width]
        z = refiner(c_t + embedding(token_(t-1)))        [tokens, width], causal over all groups of a turn
        token_t ~ output(z_t)

    With no `refiner` it is the ablation's parallel head, z_t = norm(c_t). With no `text_width` it reads no text.
    `inputs` may weigh these terms otherwise.
    """

    def __init__(
        self,
        *,
        llm_width: int,
        text_width: int | None,
        width: int,
        group_size: int,
        output: SpeechOutput,
        refiner: Transformer | PretrainedDecoder | None,
        history_dropout: float = 0.0,
        inputs: HeadInputs = HeadInputs(),
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.group_size = group_size
        self.history_dropout = history_dropout
        self.refiner = refiner
        self.output = output
        # Both read unit-norm inputs; this scale makes their outputs as large as an embedding.
        self.split = linear(llm_width, group_size * width, INIT_STD / llm_width**0.5)
        self.text_projection = linear(text_width, width, INIT_STD / text_width**0.5) if text_width else None
        self.slot_embedding = nn.Parameter(torch.zeros(group_size, width)) if inputs.slot_embedding else None
        if refiner is None:
            self.norm = RMSNorm(width)
        else:  # the last row starts a turn
            self.embedding = nn.Embedding(output.end_id + 1, width)
            nn.init.normal_(self.embedding.weight, std=INIT_STD)

    @property
    def start_id(self) -> int:
        return self.output.end_id

    def conditions(self, states: Tensor, text: Tensor, voices: Tensor) -> Tensor:
        """Returns c, [groups x k, width], from each group's LLM state, the text token chosen there, and its voice."""
        states = self.inputs.state_scale * dropout(normalise(states), self.inputs.state_dropout, self.training)
        vectors = rearrange(self.split(states), "g (k d) -> g k d", k=self.group_size)
        if self.slot_embedding is not None:
            vectors = vectors + self.slot_embedding
        shared = voices if self.text_projection is None else voices + self.text_projection(normalise(text))
        return (vectors + shared[:, None]).flatten(0, 1)

    def forward(self, conditions: Tensor, previous: Tensor, turn_lengths: Sequence[int]) -> Tensor:
        """Returns z for whole turns. `previous`, [tokens], holds the token before each."""
        if self.refiner is None:
            return self.norm(conditions)
        return self.refiner.over_spans(conditions + self._history(previous), turn_lengths)

    def _history(self, previous: Tensor) -> Tensor:
        return self.inputs.history_scale * hide_tokens(self.embedding(previous), self.history_dropout, self.training)

    def open_cache(self) -> DecodeCache:
        return self.refiner.open_cache() if self.refiner else KeyValues()

    def step(self, scope: AttentionScope | LibraryStep, conditions: Tensor, previous: Tensor) -> tuple[Tensor]:
        """Returns the next state of each sequence, [sequences, width]."""
        if self.refiner is None:
            return (self.norm(conditions),)
        return (self.refiner(conditions + self._history(previous), scope),)
