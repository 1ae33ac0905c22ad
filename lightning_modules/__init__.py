"""The two methods as LightningModules, and the base class of any further one."""

from voicegraft.lightning_modules.base import SpeechModule
from voicegraft.lightning_modules.drvoice import DrVoice
from voicegraft.lightning_modules.losses import Scores
from voicegraft.lightning_modules.prime_speech import PrimeSpeech

__all__ = ["DrVoice", "PrimeSpeech", "Scores", "SpeechModule"]
