#!/bin/bash
# sbatch configs/accelerate/slurm.sh train_vlm.py configs/vlm/qwen3_vl_8b_video_full.yaml train.shard_size=8
# A requeued job runs the same command, and so continues from its newest checkpoint.
#SBATCH --job-name=triptych
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN_HOST
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280  # otherwise the launcher kills a save 30 s after the signal
# Single quotes, so that each node fills in its own rank.
srun bash -c 'exec .venv/bin/accelerate launch --config_file configs/accelerate/multi_node.yaml \
  --num_machines "$SLURM_NNODES" --num_processes $((8 * SLURM_NNODES)) \
  --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_HOST" "$@"' bash "$@"
