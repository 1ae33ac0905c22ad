"""PRIME-Speech: a post-decoder gives a frozen speech-to-text model a voice."""

from voicegraft.methods.prime_speech.card import PrimeSpeechCard
from voicegraft.methods.prime_speech.decoding import PrimeSpeechModel
from voicegraft.methods.prime_speech.network import PrimeSpeechConfig, PrimeSpeechNetwork

__all__ = ["PrimeSpeechCard", "PrimeSpeechConfig", "PrimeSpeechModel", "PrimeSpeechNetwork"]
