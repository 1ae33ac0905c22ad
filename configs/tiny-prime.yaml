# PRIME-Speech on random tiny networks: offline, in seconds, for trying a cluster or a callback.
checkpoint_every: 10
model:
  class_path: voicegraft.lightning_modules.PrimeSpeech
  init_args:
    backbone:
      class_path: voicegraft.backbones.TinyBackbone
    post_decoder: {layers: 2, width: 32, head_width: 16}
    mtp_hidden: 32
data:
  train: packaged:train
  val: packaged:val
  test: packaged:test
  rows_per_step: 4
  rows_per_batch: 1
  row_positions: 384
  row_audio_steps: 640
  turns_per_dialogue: 3
  pack_buffer: 8
stages:
  next_token: {steps: 10, lr: 3.0e-3, final_lr: 1.0e-3}
  mtp: {steps: 30, lr: 3.0e-3, block_sizes: {4: 0.6, 2: 0.2, 1: 0.2}}
cka: {turns: 32}
samples: {count: 0}  # playing them would need the codec's weights
trainer:
  precision: 32-true
  val_check_interval: 10
  log_every_n_steps: 1
