#!/usr/bin/env bash
# Teaches SmolLM2 to hear a digit and say which number follows it. Needs the `piper` extra.
# Usage: run.sh RECORDINGS_DIR RUN_DIR [more options for `voicegraft fit`]
# RECORDINGS_DIR holds DIGIT_SPEAKER_TAKE.wav files. Running it again continues where it stopped.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "Usage: $0 RECORDINGS_DIR RUN_DIR" >&2
  exit 2
fi
here=$(cd "$(dirname "$0")" && pwd)
recordings=$1 run=$2
shift 2

python=python3
if ! "$python" -c 'import piper, voicegraft.cli.prepare' 2>/dev/null; then
  make -C "$here/../.." .venv/.installed-dev >&2
  python=$here/../../.venv/bin/python
fi

"$python" "$here/make_shards.py" "$recordings" "$run/data"
"$python" -m voicegraft fit --config "$here/recipe.yaml" --run_dir "$run" \
  --data.train "$run/data/train" --data.val "$run/data/val" --data.test "$run/data/test" "$@"
"$python" -m voicegraft evaluate "$run" --pattern S2M --json
