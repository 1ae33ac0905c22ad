# Overlay: Lightning DDP on every GPU. On the CPU, add --trainer.devices 2.
trainer:
  strategy: ddp
  devices: auto
