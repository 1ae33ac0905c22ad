"""The two methods as LightningModules."""

from voicegraft.lightning_modules.base import SpeechModule
from voicegraft.lightning_modules.drvoice import DrVoice
from voicegraft.lightning_modules.prime_speech import PrimeSpeech

__all__ = ["DrVoice", "PrimeSpeech", "SpeechModule"]
