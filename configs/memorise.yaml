# Overlay for `demo`: learn a handful of clips by heart.
model:
  init_args:
    post_decoder: {dropout: 0}
    tap_dropout: 0.3
    history_dropout: 0
data:
  val: null
  test: null
stages:
  next_token: {steps: 20}
  mtp: {steps: 200, lr: 3.0e-3, block_sizes: {4: 1, 2: 0, 1: 0}}
cka: {turns: 8}
samples: {count: 1}
