# 2 processes on a machine without a GPU, over gloo.
# MULTI_GPU is what makes the launcher start both: MULTI_CPU starts one unless MPI is set up.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
mixed_precision: 'no'
