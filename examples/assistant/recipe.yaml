# A voice for frozen SmolLM2-360M-Instruct, which hears through Whisper. run.sh supplies the data and the system prompt.
checkpoint_every: 500
keep_checkpoints: 2
model:
  class_path: voicegraft.lightning_modules.PrimeSpeech
  init_args:
    backbone:
      class_path: voicegraft.backbones.TranscribingBackbone
      init_args: {name: HuggingFaceTB/SmolLM2-360M-Instruct, recogniser: openai/whisper-base}
    tap_layer: 1  # the pointer reads the words, and the first layer is the cheapest to reach
    post_decoder: {layers: 4, width: 256, head_width: 32, dropout: 0.1}
    mtp_hidden: 256
    slot_decay: 1.0
    pointer_bytes: 21
    history_scale: 20
    tap_dropout: 0.3
    history_dropout: 0.35
    codebook_weights: [2.0, 0.8, 0.6, 0.5]
    optimizer: {class_path: voicegraft.training.muon.MuonAdamW}
    tap_cache: {max_gigabytes: 4}
    speech_sampling: {temperature: 0}
data:
  rows_per_step: 2
  row_positions: 1536
  row_audio_steps: 1200
  turns_per_dialogue: 1  # so that every tap can be cached
  num_workers: 0
stages:
  mtp: {steps: 3000, lr: 2.0e-3, warmup: 0.03, block_sizes: {4: 1}}
samples: {count: 0}
trainer:
  val_check_interval: 500
