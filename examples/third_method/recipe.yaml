# The toy method of docs/architecture.md. Run it from this folder.
model:
  class_path: read_aloud.training.ReadAloud
  init_args: {width: 64, layers: 2}
data:
  train: packaged:train
  val: packaged:val
  test: packaged:test
  rows_per_step: 2
  row_positions: 1024
stages:
  learn: {steps: 200, lr: 3.0e-3}
samples: {count: 1, max_seconds: 5}
trainer:
  val_check_interval: 100
