#!/usr/bin/env bash
# Usage: sbatch train.sbatch RUN_DIR --config RECIPE [more options for `voicegraft fit`]
# Submit it from a shell in which `voicegraft` is on PATH, and give sbatch your --account and --partition.
# The job requeues itself until the run ends: at each time limit, and up to MOST_FAULTS times in a row after a fault.
#SBATCH --job-name=voicegraft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run=$1
shift
faults=$run/faults-$SLURM_JOB_ID.log

# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
status=0
srun --kill-on-bad-exit=1 voicegraft fit --run_dir "$run" "$@" || status=$?

if [ "$status" = 0 ]; then
  rm -f "$faults"
  if grep -q '"state": "interrupted"' "$run/status.json"; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
# 75 is voicegraft's status for a fault that may pass, and above 128 a rank was killed. Any other would only recur.
elif [ "$status" = 75 ] || [ "$status" -gt 128 ]; then
  mkdir -p "$run"
  echo "$(date -Is) exit status $status" >> "$faults"
  if [ "$(wc -l < "$faults")" -le "${MOST_FAULTS:-3}" ]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
