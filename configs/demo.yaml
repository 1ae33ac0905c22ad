# PRIME-Speech on frozen whisper-tiny with Mimi, on the packaged corpus.
checkpoint_every: 250
model:
  class_path: voicegraft.lightning_modules.PrimeSpeech
  init_args:
    backbone:
      class_path: voicegraft.backbones.WhisperBackbone
      init_args: {name: openai/whisper-tiny}
    post_decoder: {layers: 3, width: 192, head_width: 32, dropout: 0.1}
    mtp_hidden: 256
    # So small a corpus is soon memorised; these settings make the model read its text instead.
    tap_dropout: 0.2
    history_dropout: 0.5
    codebook_weights: [2.0]
    optimizer: {weight_decay: 0.1}
    tap_cache: {max_gigabytes: 1}
    speech_sampling: {temperature: 0}
data:
  train: packaged:train
  val: packaged:val
  test: packaged:test
  rows_per_step: 2
  rows_per_batch: 2
  row_positions: 512
  row_audio_steps: 640
stages:
  next_token: {steps: 150, lr: 2.0e-3, final_lr: 5.0e-4, warmup: 0.1}
  mtp: {steps: 1100, lr: 2.0e-3, warmup: 0.05, block_sizes: {4: 0.9, 2: 0.05, 1: 0.05}}
cka: {turns: 96}
samples: {count: 2, judged: 6}
trainer:
  devices: 1
  val_check_interval: 250
