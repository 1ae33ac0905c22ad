"""Tiny random speech LLMs, saved to disk with their processors as a download would be."""

import base64
import json

import peft
import torch
import transformers as tf
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from voicegraft.backbones import TinyBackbone

TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 256, "bos_token_id": 0, "pad_token_id": 0}
WHISPER_LIKE = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}


def template(clip):
    """Our own wording, with the one thing that matters of a family's: how it frames a clip."""
    return (
        "{% for turn in messages %}<|{{ turn.role }}|>{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for item in turn.content %}{{ item.text if item.type == 'text' else '"
        + clip
        + "' }}{% endfor %}{% endif %}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def tokenizer(*controls, **named):
    plain = TinyBackbone().load_tokenizer()
    plain.add_tokens([*named.values(), *controls], special_tokens=True)
    backend = plain.backend_tokenizer
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", extra_special_tokens=named
    )


def saved(folder, model):
    for name, weight in model.named_parameters():
        if weight.ndim > 1:  # large enough that the text follows the audio
            weight.data.normal_(std=1.5 / weight[0].numel() ** 0.5)
        elif name.endswith("bias"):
            weight.data.zero_()
    model.save_pretrained(folder)
    return model


def add_lora(model, folder, target):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=target, init_lora_weights=False))
    tf.PreTrainedModel.save_pretrained(model, folder)


def phi4(folder):
    words = tokenizer(audio_token="<|audio|>", image_token="<|image|>")
    audio = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_blocks": 2,
        "num_attention_heads": 2,
        "ext_pw_out_channel": 16,
    }
    audio |= {"depthwise_separable_out_channel": 16, "nemo_conv_channels": 8, "audio_token_id": words.audio_token_id}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.Phi4MultimodalConfig(
        **TEXT, audio_config=audio, vision_config=vision | {"image_token_id": words.image_token_id}
    )
    add_lora(
        saved(folder, tf.Phi4MultimodalForCausalLM(config)),
        folder / "speech-lora",
        r"model\.layers\.\d+\.self_attn\.qkv_proj",
    )
    parts = (tf.Phi4MultimodalImageProcessor(), tf.Phi4MultimodalFeatureExtractor(), words)
    tf.Phi4MultimodalProcessor(*parts, chat_template=template("<|audio|>")).save_pretrained(folder)


def qwen2_audio(folder):
    words = tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|im_start|>", "<|im_end|>")
    config = tf.Qwen2AudioConfig(
        audio_config=WHISPER_LIKE, text_config=TEXT | {"model_type": "qwen2"}, audio_token_index=260
    )
    saved(folder, tf.Qwen2AudioForConditionalGeneration(config))
    # It falls back on the template that ships with transformers, which numbers the clips.
    tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=128), words).save_pretrained(folder)


def qwen25_omni(folder):
    names = ["audio", "audio_bos", "audio_eos", "image", "video", "vision_bos", "vision_eos"]
    words = tokenizer(**{f"{name}_token": f"<|{name}|>" for name in names})
    ids = {"audio_token_index": 260, "audio_start_token_id": 261, "audio_end_token_id": 262, "image_token_index": 263}
    rotary = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = tf.Qwen2_5OmniThinkerConfig(
        audio_config=WHISPER_LIKE | {"output_dim": 32},
        vision_config=vision,
        text_config=TEXT | {"rope_parameters": rotary, "tie_word_embeddings": False},
        **ids | {"video_token_index": 264, "vision_start_token_id": 265},
    )
    # The published checkpoints hold the whole model, of which the thinker is a part.
    saved(
        folder,
        tf.Qwen2_5OmniForConditionalGeneration(
            tf.Qwen2_5OmniConfig(thinker_config=config.to_dict(), enable_audio_output=False)
        ),
    )
    parts = (
        tf.Qwen2VLImageProcessor(),
        tf.Qwen2VLVideoProcessor(),
        tf.WhisperFeatureExtractor(feature_size=128),
        words,
    )
    tf.Qwen2_5OmniProcessor(*parts, chat_template=template("<|audio_bos|><|audio|><|audio_eos|>")).save_pretrained(
        folder
    )


def voxtral(folder):
    audio = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = TEXT | {"model_type": "llama", "head_dim": 16, "eos_token_id": 2}
    saved(
        folder,
        tf.VoxtralForConditionalGeneration(tf.VoxtralConfig(audio_config=audio, text_config=text, audio_token_id=24)),
    )
    tf.WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)
    controls = [getattr(each["token_str"], "value", each["token_str"]) for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    controls += [f"<SPECIAL_{rank}>" for rank in range(len(controls), 24)]
    controls += [token.value for token in (SpecialTokens.audio, SpecialTokens.begin_audio, SpecialTokens.transcribe)]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 320, "default_num_special_tokens": 64, "version": "v7"},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
        ],
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(controls)],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30.0,
            "audio_encoding_config": spectrogram,
        },
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def granite_speech(folder):
    words = tokenizer(audio_token="<|audio|>")
    encoder = {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "dim_head": 8, "output_dim": 8}
    projector = {"model_type": "blip_2_qformer", "hidden_size": 16, "encoder_hidden_size": 16, "intermediate_size": 16}
    projector |= {"num_hidden_layers": 1, "num_attention_heads": 2, "cross_attention_frequency": 1}
    text = TEXT | {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 2.0}
    config = tf.GraniteSpeechConfig(
        text_config=text, encoder_config=encoder, projector_config=projector, audio_token_index=260
    )
    model = saved(folder, tf.GraniteSpeechForConditionalGeneration(config))
    model.name_or_path = str(folder)
    add_lora(model, folder, ["q_proj", "v_proj"])
    processor = tf.GraniteSpeechProcessor(tf.GraniteSpeechFeatureExtractor(), words, chat_template=template("unused"))
    processor.save_pretrained(folder)


FAMILIES = {build.__name__: build for build in (phi4, qwen2_audio, qwen25_omni, voxtral, granite_speech)}


def build(family, folder):
    torch.manual_seed(0)
    FAMILIES[family](folder)
    return str(folder)
