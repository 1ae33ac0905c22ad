#!/usr/bin/env bash
# Usage: sbatch train.sbatch RUN_DIR --config RECIPE [more options for `voicegraft fit`]
#SBATCH --job-name=voicegraft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run=$1
shift

# A failed job ends the script here, and is not requeued: it would only fail again.
srun --kill-on-bad-exit=1 voicegraft fit --run_dir "$run" "$@"

if grep -q '"state": "interrupted"' "$run/status.json"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
