# DrVoice on random tiny networks: offline, in seconds, for trying a cluster or a callback.
checkpoint_every: 10
model:
  class_path: voicegraft.lightning_modules.DrVoice
  init_args:
    llm:
      class_path: voicegraft.backbones.TinyBackbone
      init_args: {depth: 2}
    encoder:
      class_path: voicegraft.backbones.TinyEncoder
    speech_head: {layers: 1, width: 32, head_width: 16}
    speech_embedding_width: 16
data:
  train: packaged:train
  val: packaged:val
  test: packaged:test
  rows_per_step: 4
  rows_per_batch: 1
  row_positions: 512
  row_audio_steps: 640
  pack_buffer: 8
stages:
  learn: {steps: 10, lr: 3.0e-3, final_lr: 1.0e-3, decay: cosine}
  refine: {steps: 30, lr: 1.0e-3, final_lr: 1.0e-4, decay: cosine}
cocktail: {stage: refine, alpha: 0.5}
samples: {count: 0}  # playing them would need the codec's weights
trainer:
  precision: 32-true
  val_check_interval: 10
  log_every_n_steps: 1
