#!/bin/bash
# sbatch configs/accelerate/slurm.sh train_vlm.py configs/vlm/qwen3_vl_8b_video_full.yaml train.shard_size=8
#
# Ten minutes before the time limit the run saves, and the job queues itself again. So does a run that stalled.
# A requeued job runs the same command, and so continues from its newest checkpoint.
#SBATCH --job-name=triptych
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

MAX_RESTARTS=${MAX_RESTARTS:-30}  # a job that was restarted this often is not requeued after a stall
MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN_HOST
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540  # otherwise the launcher kills a save 30 s after the signal

launch_on_this_node() {
  # gloo binds the address of the host's name, which is often the loopback one.
  local interface=${GLOO_SOCKET_IFNAME:-$(ip -o -4 route show default | sed -n '1s/.* dev \([^ ]*\).*/\1/p')}
  if [ -n "$interface" ]; then export GLOO_SOCKET_IFNAME=$interface; fi
  exec .venv/bin/accelerate launch --config_file configs/accelerate/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_GPUS_ON_NODE * SLURM_NNODES)) \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_HOST" "$@"
}
export -f launch_on_this_node

# Slurm's --requeue covers failed nodes and preemption, but not the time limit.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

output=$(mktemp)
trap 'rm -f "$output"' EXIT
# Some versions of srun do not inherit --cpus-per-task, and would give all the ranks of a node one core.
(srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
  bash -c 'launch_on_this_node "$@"' bash "$@" 2>&1 | tee "$output") &
run=$!
while kill -0 "$run" 2>/dev/null; do wait "$run"; done  # a signal ends a wait early
wait "$run"
status=$?

# A stalled rank exits with 75. The launcher only prints that, and exits with 1 itself.
if [ "$status" -ne 0 ]; then
  if $out_of_time || { grep -Eq 'exitcode *: 75\b' "$output" && [ "${SLURM_RESTART_COUNT:-0}" -lt "$MAX_RESTARTS" ]; }; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
