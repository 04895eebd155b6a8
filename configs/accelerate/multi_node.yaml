# 4 machines of 8 GPUs. Each passes --machine_rank and --main_process_ip, as slurm.sh does.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 4
num_processes: 32
main_process_port: 29500
same_network: true
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
