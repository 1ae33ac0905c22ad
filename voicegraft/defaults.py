"""Defaults and names that `--help` shows. They stand apart from their users, which take seconds to import."""

from typing import Literal

Match = Literal["exact", "last_word", "contains"]

DEFAULT_JUDGE = "openai/whisper-base"
DEFAULT_SHARD_SIZE = 2000
REPLY_TOKENS = 400
EXCHANGE_ROLES = ("id", "prompt", "user_audio", "transcript", "reply", "reply_audio", "reply_tokens", "speaker")
COLUMN_ROLES = ("audio", "text", "tokens", *EXCHANGE_ROLES, "answers", "translation", "start", "end", "duration")
BUILT_IN_CODECS = {
    "mimi": "voicegraft.speech_codecs.MimiCodec",
    "dac": "voicegraft.speech_codecs.DacCodec",
    "encodec": "voicegraft.speech_codecs.EncodecCodec",
    "cosyvoice2": "voicegraft.speech_codecs.CosyVoiceCodec",
    "cosyvoice1": "voicegraft.speech_codecs.CosyVoiceCodec:version=1",
    "cosyvoice3": "voicegraft.speech_codecs.CosyVoiceCodec:version=3",
}

# The limits of `serve`.
UPLOAD_MB = 50
AUDIO_SECONDS = 120
CONVERSATIONS = 16
STALLED_SECONDS = 30
