# 8 GPUs in one machine, each with a whole copy of the model.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
mixed_precision: bf16
