"""Waveforms to speech tokens and back."""

from voicegraft.speech_codecs.base import Codec, CodecIdentity
from voicegraft.speech_codecs.cosyvoice import CosyVoiceCodec
from voicegraft.speech_codecs.dac import DacCodec
from voicegraft.speech_codecs.encodec import EncodecCodec
from voicegraft.speech_codecs.mimi import MimiCodec

__all__ = ["BUILT_IN_CODECS", "Codec", "CodecIdentity", "CosyVoiceCodec", "DacCodec", "EncodecCodec", "MimiCodec"]

BUILT_IN_CODECS = {
    "mimi": "voicegraft.speech_codecs.MimiCodec",
    "dac": "voicegraft.speech_codecs.DacCodec",
    "encodec": "voicegraft.speech_codecs.EncodecCodec",
    "cosyvoice2": "voicegraft.speech_codecs.CosyVoiceCodec",
    "cosyvoice1": "voicegraft.speech_codecs.CosyVoiceCodec:version=1",
    "cosyvoice3": "voicegraft.speech_codecs.CosyVoiceCodec:version=3",
}
