"""The recognisers that listen to replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.backbones.whisper import WINDOW_SECONDS, WhisperBackbone
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.normalising import Normaliser
from voicegraft.internals.torch_private import cpu_has_bf16
from voicegraft.names import language_code
from voicegraft.pretrained import inference_dtype, load_pretrained, require_complete

SHORTEST_SECONDS = 0.05  # too short for a word, and for some models' first convolutions
SOUND_TAG = re.compile(r"\[[^\]]*\]")  # such as [MUSIC], which nobody said
WHISPER_BATCH = 32


class Judge(ABC):
    """A speech recogniser that writes down what a reply says, and normalises texts so that they can be compared."""

    model: Any  # a transformers model, whose class is chosen at run time

    def __init__(self, language: str) -> None:
        self.language = language

    @torch.no_grad()
    def transcribe(self, audios: Sequence[Audio]) -> list[str]:
        """Each is heard whole, however long, and as it would be alone."""
        with torch.autocast(self.model.device.type, enabled=False):
            written = self._transcribe([audio for audio in audios if audio.seconds >= SHORTEST_SECONDS])
        heard = (SOUND_TAG.sub("", text).strip() for text in written)
        return [next(heard) if audio.seconds >= SHORTEST_SECONDS else "" for audio in audios]

    @abstractmethod
    def _transcribe(self, audios: list[Audio]) -> list[str]: ...

    @property
    def spellings(self) -> dict[str, str]:
        """The American spelling of each British word that the judge knows."""
        return {}

    @cached_property
    def normalise(self) -> Normaliser:
        return Normaliser(self.language, self.spellings)


class WhisperJudge(Judge):
    """A judge that is a Whisper model."""

    def __init__(self, name: str, language: str) -> None:
        super().__init__(language)
        self._whisper = WhisperBackbone(name, language=language)
        known = self._whisper.settings.lang_to_id if self._whisper.task_options else ["<|en|>"]
        if f"<|{language}|>" not in known:
            raise VoicegraftError(f"The judge {name} does not know the language {language!r}. Give another judge.")
        self.model = self._whisper.model
        self._options = {"do_sample": False, "num_beams": 1, **self._whisper.task_options}

    @property
    def spellings(self) -> dict[str, str]:
        return self._whisper.processor.tokenizer.english_spelling_normalizer or {}

    def _transcribe(self, audios: list[Audio]) -> list[str]:
        short = [audio for audio in audios if audio.seconds <= WINDOW_SECONDS]
        batches = (short[first : first + WHISPER_BATCH] for first in range(0, len(short), WHISPER_BATCH))
        heard = (text for batch in batches for text in self._whisper.transcribe(*batch))
        return [next(heard) if audio.seconds <= WINDOW_SECONDS else self._long_form(audio) for audio in audios]

    def _long_form(self, audio: Audio) -> str:
        features = self._whisper.processor.feature_extractor(
            audio.at_rate(HEARING_RATE).numpy(),
            sampling_rate=HEARING_RATE,
            truncation=False,
            padding="longest",
            return_attention_mask=True,
            return_tensors="pt",
        )
        output = self.model.generate(
            **features.to(self.model.device, self.model.dtype), return_timestamps=True, **self._options
        )
        return self._whisper.text(output[0].tolist())


class CTCJudge(Judge):
    """A judge that is a CTC model, such as wav2vec 2.0."""

    def __init__(self, name: str, language: str) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

        super().__init__(language)
        self.model, report = load_pretrained(AutoModelForCTC, name, output_loading_info=True)
        # The one weight that such checkpoints often lack serves only in training.
        require_complete(name, [key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")])
        self._features = load_pretrained(AutoFeatureExtractor, name)
        self._tokenizer = load_pretrained(AutoTokenizer, name)

    def _transcribe(self, audios: list[Audio]) -> list[str]:
        """Clips go one at a time, since padding changes what many of these models hear, and long ones in windows."""
        from transformers import AutomaticSpeechRecognitionPipeline

        recognise = AutomaticSpeechRecognitionPipeline(
            self.model,
            feature_extractor=self._features,
            tokenizer=self._tokenizer,
            device=self.model.device,
            chunk_length_s=WINDOW_SECONDS,
        )
        results: list[Any] = [recognise(audio.at_rate(self._features.sampling_rate).numpy()) for audio in audios]
        return [result["text"] for result in results]


def load_judge(name: str, language: str, device: torch.device, dtype: torch.dtype | None = None) -> Judge:
    from transformers import MODEL_FOR_CTC_MAPPING, AutoConfig

    language = language_code(language, "The judge's language")
    config = load_pretrained(AutoConfig, name)
    if config.model_type != "whisper" and type(config) not in MODEL_FOR_CTC_MAPPING:
        raise VoicegraftError(f"The judge {name} is a {config.model_type} model. Give a Whisper or CTC model.")
    judge = WhisperJudge(name, language) if config.model_type == "whisper" else CTCJudge(name, language)
    # On a processor with bf16, Whisper takes under half the time in it, and few of its transcripts change.
    is_quicker = isinstance(judge, WhisperJudge) and device.type == "cpu" and cpu_has_bf16()
    judge.model.to(device, dtype or (torch.bfloat16 if is_quicker else inference_dtype(device)))
    return judge
