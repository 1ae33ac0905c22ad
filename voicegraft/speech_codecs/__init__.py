"""Waveforms to speech tokens and back."""

from voicegraft.speech_codecs.base import Codec, CodecIdentity, codec_from_name
from voicegraft.speech_codecs.mimi import MimiCodec

__all__ = ["Codec", "CodecIdentity", "MimiCodec", "codec_from_name"]
