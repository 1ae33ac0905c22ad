# Overlay for `demo`: learn a handful of clips by heart.
model:
  init_args:
    # Whisper spells and punctuates in its own way. With the text this unreliable, the speech follows itself.
    text_noise: 0.7
    history_dropout: 0
data:
  val: null
  test: null
stages:
  next_token: {steps: 20}
  mtp: {steps: 250, lr: 3.0e-3, block_sizes: {4: 1, 2: 0, 1: 0}}
cka: {turns: 8}
samples: {count: 1}
