# DrVoice on spoken digits. run.sh supplies the data.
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
    patterns: {S2M: 4, S2T: 4, T2M: 0.5, T2T: 0.5, STC: 0.5, SAC: 0.5, SUC: 0.5}
    group_size: 10  # four Mimi codebooks give 50 tokens a second, so the LLM runs at 5 Hz
    speech_embedding_width: 64
    speech_head: {layers: 2, width: 192, head_width: 32}
    encoder_cache: {max_gigabytes: 1}
    speech_sampling: {temperature: 0}
data:
  test_match: last_word  # an answer is right if it ends with the right number
  rows_per_step: 1
  row_positions: 512
  row_audio_steps: 1536
stages:
  learn: {steps: 200, lr: 5.0e-4, final_lr: 5.0e-5, decay: cosine, warmup: 0.05}
  refine: {steps: 60, lr: 1.0e-4, final_lr: 1.0e-5, decay: cosine, warmup: 0.05}
cocktail: {stage: refine, alpha: 0.5}
samples: {count: 2, max_seconds: 4}
trainer:
  devices: 1
  val_check_interval: 100
