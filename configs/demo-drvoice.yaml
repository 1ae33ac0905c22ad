# DrVoice on whisper-tiny's encoder and SmolLM2-135M-Instruct with Mimi, on the packaged corpus.
# It is short enough for a CPU, and too short to learn the task. examples/digits does learn its own.
checkpoint_every: 100
keep_checkpoints: 2
model:
  class_path: voicegraft.lightning_modules.DrVoice
  init_args:
    llm:
      class_path: voicegraft.backbones.CausalLMBackbone
      init_args: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    encoder:
      class_path: voicegraft.backbones.WhisperEncoder
      init_args: {name: openai/whisper-tiny}
    patterns: {S2M: 6, S2T: 1, T2M: 1, T2T: 0.25, STC: 0.25, SAC: 0.25, SUC: 0.25}
    group_size: 10  # four Mimi codebooks give 50 tokens a second, so the LLM runs at 5 Hz
    speech_embedding_width: 64
    speech_head: {layers: 3, width: 192, head_width: 32}
    encoder_cache: {max_gigabytes: 1}
    speech_sampling: {temperature: 0}
data:
  train: packaged:train
  val: packaged:val
  test: packaged:test
  rows_per_step: 1
  row_positions: 512
  row_audio_steps: 1536
stages:
  learn: {steps: 340, lr: 1.0e-3, final_lr: 1.0e-4, decay: cosine, warmup: 0.05}
  refine: {steps: 60, lr: 2.0e-4, final_lr: 2.0e-5, decay: cosine}
cocktail: {stage: refine, alpha: 0.5}
samples: {count: 2, max_seconds: 5}
trainer:
  devices: 1
  val_check_interval: 100
