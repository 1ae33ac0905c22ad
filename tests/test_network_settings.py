"""A network's or a codec's setting that is out of range is refused by name."""

from functools import partial
from math import nan

import pytest

from tests.support import refusal
from voicegraft.backbones import CausalLMBackbone, TinyBackbone, TinyEncoder, WhisperBackbone
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import DrVoice, PrimeSpeech
from voicegraft.models.transformer import TransformerShape
from voicegraft.speech_codecs import CodecIdentity

CODES = {"codebooks": 1, "codebook_size": 16}
PRIME = partial(PrimeSpeech, TinyBackbone())
DRVOICE = partial(DrVoice, TinyBackbone(), TinyEncoder())
IDENTITY = partial(CodecIdentity, name="mine", revision="1", frame_rate=25, **CODES)


def post_decoder(**sizes):
    return PRIME(post_decoder=TransformerShape(**sizes))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (post_decoder, "layers", 0),
        (post_decoder, "width", 0),
        (post_decoder, "head_width", 0),
        (post_decoder, "dropout", 2),
        (post_decoder, "dropout", nan),
        (PRIME, "mtp_hidden", 0),
        (PRIME, "max_block_size", 0),
        (PRIME, "history_dropout", 2),
        (PRIME, "text_noise", -1),
        (PRIME, "spelling_bytes", -1),
        (PRIME, "ctc_weight", nan),
        (DRVOICE, "group_size", 0),
        (DRVOICE, "text_lead", -1),
        (TinyBackbone, "depth", 0),
        (TinyBackbone, "width", 6),
        (TinyBackbone, "seed", 2**70),
        (TinyEncoder, "seed", 2**70),
        (WhisperBackbone, "task", "sing"),
        (WhisperBackbone, "language", "Elvish"),
        (lambda dtype: CausalLMBackbone("unread", dtype=dtype).load(), "dtype", "bf16"),
        (IDENTITY, "codebook_size", 0),
        (IDENTITY, "frame_rate", nan),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(make, name, value):
    with pytest.raises(VoicegraftError, match=name):
        make(**{name: value})


def test_the_command_line_refuses_a_transformers_dropout_of_two():
    assert "dropout must be" in refusal("plan", "--config=tiny-prime", "--model.post_decoder.dropout=2")
