# The demo's post-decoder on a frozen chat model. prime_findings.py supplies the data.
checkpoint_every: 250
keep_checkpoints: 1
model:
  class_path: voicegraft.lightning_modules.PrimeSpeech
  init_args:
    backbone:
      class_path: voicegraft.backbones.CausalLMBackbone
      init_args: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    post_decoder: {layers: 3, width: 192, head_width: 32, dropout: 0.1}
    mtp_hidden: 256
    tap_dropout: 0.2
    history_dropout: 0.5
    codebook_weights: [2.0]
    optimizer: {weight_decay: 0.1}
    tap_cache: {max_gigabytes: 2}
    speech_sampling: {temperature: 0}
data:
  rows_per_step: 1
  row_positions: 1280
  row_audio_steps: 1536
stages:
  next_token: {steps: 150, lr: 2.0e-3, final_lr: 5.0e-4, warmup: 0.1}
  mtp: {steps: 1100, lr: 2.0e-3, warmup: 0.05, block_sizes: {4: 0.8, 2: 0.1, 1: 0.1}}
cka: {turns: 256}
samples: {count: 0}
trainer:
  devices: 1
  val_check_interval: 250
