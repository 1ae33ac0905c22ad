"""The recogniser that listens to replies."""

from collections.abc import Iterable

import torch
from torchmetrics.functional.text import word_error_rate

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.backbones.whisper import WINDOW_SECONDS, WhisperBackbone

MOST_TOKENS_A_SECOND = 12  # past this Whisper is looping, not transcribing


class WhisperJudge:
    def __init__(self, name: str, language: str, device: torch.device) -> None:
        self._whisper = WhisperBackbone(name, language=language)
        self._whisper.model.to(device)

    @torch.no_grad()
    def transcribe(self, audio: Audio) -> str:
        if not len(audio.samples):
            return ""
        whisper = self._whisper
        if audio.seconds <= WINDOW_SECONDS:
            limit = min(16 + round(MOST_TOKENS_A_SECOND * audio.seconds), whisper.max_positions - 8)
            inputs = {"input_features": whisper.features(audio), "max_new_tokens": limit}
        else:  # Whisper's long-form decoding, so that nothing is cut
            features = whisper.processor.feature_extractor(
                audio.at_rate(HEARING_RATE).numpy(),
                sampling_rate=HEARING_RATE,
                truncation=False,
                padding="longest",
                return_attention_mask=True,
                return_tensors="pt",
            )
            inputs = {**features.to(whisper.device), "return_timestamps": True}
        output = whisper.model.generate(**inputs, do_sample=False, num_beams=1, **whisper.task_options)
        return whisper.text(output[0].tolist())

    def normalise(self, text: str) -> str:
        """Whisper's own rules: case, punctuation and, in English, spelling and numbers."""
        tokenizer = self._whisper.processor.tokenizer
        return (tokenizer.normalize if self._whisper.language == "en" else tokenizer.basic_normalize)(text).strip()

    def error_rate(self, pairs: Iterable[tuple[str | None, str]]) -> float | None:
        """Word errors over words said, for pairs of what was heard (if anything was played) and what was said."""
        texts = [(self.normalise(heard), self.normalise(said)) for heard, said in pairs if heard is not None]
        if not any(said for _, said in texts):
            return None
        return float(word_error_rate([heard for heard, _ in texts], [said for _, said in texts]))
