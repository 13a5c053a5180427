#!/bin/bash
# sbatch examples/pretrain.sbatch run.toml --mesh dp=-1,tp=8 --precision bf16 --out /shared/my-run
#
# Two minutes before the time limit, Slurm sends SIGTERM to torchrun, and the run saves and exits.
# Submit the same line again to go on, on any number of nodes.
#SBATCH --job-name=meshwright
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110ulimit -n "$(ulimit -Hn)"  # the job's store has several sockets for each rank

# Where a node's name resolves to a loopback address, name its interface. See docs/scaling-out.md.
# export GLOO_SOCKET_IFNAME=eth0

srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m meshwright train "$@"
