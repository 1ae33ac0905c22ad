# A small post-decoder on a frozen chat model. spelling.py supplies the data and our additions.
checkpoint_every: 500
keep_checkpoints: 1
model:
  class_path: voicegraft.lightning_modules.PrimeSpeech
  init_args:
    backbone:
      class_path: voicegraft.backbones.CausalLMBackbone
      init_args: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    tap_layer: 2
    post_decoder: {layers: 4, width: 256, head_width: 32, dropout: 0.1}
    mtp_hidden: 256
    slot_decay: 1.0
    history_scale: 40
    tap_dropout: 0.3
    history_dropout: 0.35
    codebook_weights: [2.0, 0.8, 0.6, 0.5]
    optimizer: {class_path: voicegraft.training.muon.MuonAdamW}
    tap_cache: {max_gigabytes: 2}
    speech_sampling: {temperature: 0}
data:
  rows_per_step: 1
  row_positions: 1536
  row_audio_steps: 1200
  num_workers: 0
stages:
  mtp: {steps: 1200, lr: 2.0e-3, warmup: 0.05, block_sizes: {4: 1}}
samples: {count: 0}
trainer:
  devices: 1
  val_check_interval: 400
