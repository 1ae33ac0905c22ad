# Overlay: DeepSpeed ZeRO-2, which shards gradients and optimizer state.
trainer:
  strategy: zero2
  devices: auto
