# Overlay: FSDP2, which shards the trained weights as well.
trainer:
  strategy: fsdp
  devices: auto
