#!/usr/bin/env bash
# Pretraining on several nodes. Flags go to training; the job resumes whenever Slurm requeues it:
#     sbatch experiments/slurm.sh --data /shared/corpus --cache-dir /shared/cache --preset base --out runs/base
# Submit it with the environment active. sbatch's own options override the lines below.
#SBATCH --job-name=llama-small
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"

# With torchrun's usual 30 seconds, a large model could be killed while it saves.
# In some releases of Slurm, srun doesn't inherit the job's CPUs.
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240 srun --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=auto --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    -m llama_small.train "$@" &
step=$!

# Preemption sends SIGTERM to the step, which saves, and Slurm requeues the job. The save must fit in
# the cluster's KillWait or GraceTime, and this script must outlast it. Shortly before the time limit, the
# script does both things itself.
out_of_time=0
trap : TERM
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
status=$?

if ((out_of_time && status)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
