# DrVoice with the paper's settings: Whisper-large-v3 and Qwen2.5-7B-Instruct. Point each source at your shards.
model:
  class_path: voicegraft.lightning_modules.DrVoice
  init_args:
    llm:
      class_path: voicegraft.backbones.CausalLMBackbone
      init_args: {name: Qwen/Qwen2.5-7B-Instruct, dtype: bfloat16}
    encoder:
      class_path: voicegraft.backbones.WhisperEncoder
      init_args: {name: openai/whisper-large-v3, dtype: bfloat16}
    speech_head_lm:
      class_path: voicegraft.backbones.CausalLMBackbone
      init_args: {name: Qwen/Qwen2.5-0.5B, dtype: bfloat16}
    codec:
      class_path: voicegraft.speech_codecs.CosyVoiceCodec
    group_size: 5
    activation_checkpointing: true
data:
  # The weights are the paper's thousands of hours.
  train:
    speech_to_speech: {shards: data/speech_to_speech, weight: 26}
    speech_to_text: {shards: data/speech_to_text, weight: 20}
    asr: {shards: data/asr, weight: 10}
  val: data/val
  test: data/test
  judge: openai/whisper-large-v3
  rows_per_step: 128  # and so at most 128 devices
  rows_per_batch: 4
  row_positions: 2048
  row_audio_steps: 8192
  num_workers: 1
stages:
  learn: {passes: 1, lr: 1.0e-4, final_lr: 1.0e-5, decay: cosine, warmup: 0.02}
  refine: {passes: 1, lr: 2.0e-5, final_lr: 2.0e-6, decay: cosine, warmup: 0.02}
cocktail: {stage: refine, alpha: 0}
samples: {judged: 32}
trainer:
  strategy: zero2
  precision: bf16-mixed
