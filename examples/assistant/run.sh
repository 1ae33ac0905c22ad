#!/usr/bin/env bash
# Builds the talking assistant in RUN_DIR/voice, from nothing but prompts. Running it again continues where it stopped.
# Usage: run.sh RUN_DIR [more options for `voicegraft fit`]
# The environment may set LLM (a hub name), PROMPTS (how many to train on) and RANKS (processes).
set -euo pipefail
if [ $# -lt 1 ]; then
  echo "Usage: $0 RUN_DIR [more options for voicegraft fit]" >&2
  exit 2
fi
here=$(cd "$(dirname "$0")" && pwd)
run=$1
shift
llm=${LLM:-HuggingFaceTB/SmolLM2-360M-Instruct}
system="You are a voice assistant. Answer in one short sentence."

python=python3
if ! "$python" -c 'import piper, voicegraft' 2>/dev/null; then
  make -C "$here/../.." .venv/.installed-dev >&2
  python=$here/../../.venv/bin/python
fi

# One process on a GPU, or else two that share the cores.
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
ranks=${RANKS:-$((gpus > 0 ? 1 : 2))}
cores=$(getconf _NPROCESSORS_ONLN)
on_all_ranks() {
  OMP_NUM_THREADS=$((cores > ranks ? cores / ranks : 1)) "$python" -m torch.distributed.run \
    --standalone --local_addr 127.0.0.1 --nproc_per_node "$ranks" -m voicegraft "$@"
}
dtype=float32
precision=32-true
piper_precision=32-true # Piper runs on the processor, even beside a GPU
if grep -q bf16 /proc/cpuinfo; then
  piper_precision=bf16-mixed
fi
if [ "$gpus" -gt 0 ] || [ "$piper_precision" = bf16-mixed ]; then
  dtype=bfloat16
  precision=bf16-mixed
fi
writer=(--backbone "voicegraft.backbones.CausalLMBackbone:name=$llm,dtype=$dtype" --system "$system")
speaker=(--engine "piper:precision=$piper_precision" --max_wer inf)

"$python" "$here/prompts.py" "$run/prompts" --count "${PROMPTS:-15600}"

# Training needs only the replies' speech, since the LLM reads the questions as text.
on_all_ranks synthesize "$run/prompts/train.txt" --out "$run/replies" "${writer[@]}" \
  --max_reply_tokens 64 --batch_size 256 --voice --user_voices --max_wer inf
on_all_ranks synthesize "$run/replies/manifest.jsonl" --out "$run/speech/train" "${speaker[@]}" --user_voices
on_all_ranks prepare "$run/speech/train/manifest.jsonl" --out "$run/data/train" --codec "mimi:precision=$precision" \
  --shard_size 500

# The held-out questions are asked aloud, in other voices.
for split in val test; do
  on_all_ranks synthesize "$run/prompts/$split.jsonl" --out "$run/speech/$split" "${writer[@]}" "${speaker[@]}"
  "$python" -m voicegraft prepare "$run/speech/$split/manifest.jsonl" --out "$run/data/$split"
done

on_all_ranks fit --config "$here/recipe.yaml" --run_dir "$run/training" \
  --model.backbone.name "$llm" --model.system "$system" \
  --data.train "$run/data/train" --data.val "$run/data/val" --data.test "$run/data/test" "$@"
if [ ! -f "$run/voice/voicegraft.json" ]; then
  "$python" -m voicegraft export "$run/training" --out "$run/voice" --dtype bfloat16 --public
fi
on_all_ranks evaluate "$run/voice" --data "$run/data/test" --out "$run/evaluation.json"
"$python" "$here/new_words.py" "$run/data/train" "$run/evaluation.json"
