"""What is particular to Phi-4-multimodal, Qwen2-Audio, Qwen2.5-Omni and Granite Speech."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from voicegraft.backbones.audio_lm import AudioLMBackbone


class Phi4MultimodalBackbone(AudioLMBackbone):
    """With the LoRA in its `speech-lora` folder, for typed turns too."""

    model_class, processor_class = "Phi4MultimodalForCausalLM", "Phi4MultimodalProcessor"
    padding_changes_speech = True

    def adapter_folder(self, config: Any) -> str:
        return "speech-lora"

    def watch_merge(self, observer: Callable[[Tensor], None]) -> Any:
        merge = self.model.get_decoder().embed_tokens_extend  # Phi-4 merges inside its decoder
        return merge.register_forward_hook(lambda _, __, embeddings: observer(embeddings))


class Qwen2AudioBackbone(AudioLMBackbone):
    model_class, processor_class = "Qwen2AudioForConditionalGeneration", "Qwen2AudioProcessor"
    numbers_clips = True  # "Audio 2: "

    @property
    def longest_clip_seconds(self) -> float:
        return self.processor.feature_extractor.chunk_length


class Qwen25OmniBackbone(AudioLMBackbone):
    """The thinker alone."""

    model_class, processor_class = "Qwen2_5OmniThinkerForConditionalGeneration", "Qwen2_5OmniProcessor"

    @property
    def longest_clip_seconds(self) -> float:
        return self.processor.feature_extractor.chunk_length


class GraniteSpeechBackbone(AudioLMBackbone):
    """If the model has a LoRA, it is on for typed turns too, so that a conversation's cache stays valid."""

    model_class, processor_class = "GraniteSpeechForConditionalGeneration", "GraniteSpeechProcessor"
    template_takes_lists, padding_changes_speech = False, True

    def adapter_folder(self, config: Any) -> str | None:
        return "" if config.has_lora_adapter else None
