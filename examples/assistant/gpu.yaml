# An overlay on recipe.yaml for one GPU and a larger LLM. It is a starting point, and has never run on a GPU.
#   LLM=Qwen/Qwen2.5-7B-Instruct examples/assistant/run.sh RUN_DIR --config examples/assistant/gpu.yaml
model:
  init_args:
    backbone:
      init_args: {dtype: bfloat16, recogniser: openai/whisper-large-v3-turbo}
    post_decoder: {layers: 8, width: 512, head_width: 64}
    mtp_hidden: 512
    tap_cache: {max_gigabytes: 0}
data:
  rows_per_step: 8
  rows_per_batch: 8
  turns_per_dialogue: 5  # a GPU can afford to run the backbone on every pass, so training meets long histories
  num_workers: 4
stages:
  mtp: {steps: 10000, lr: 1.0e-3}
