# A new VLM, stage 2: instruction tuning from the export of assemble_stage1.yaml.
task: vlm
model: {name: runs/vlm_assemble_stage1/export}
data:
  train: [{path: datasets/instructions/train.json, root: datasets/instructions/media, holdout: 0.01}]
  max_length: 4096
  group_by_length: 8
train: {epochs: 1, global_batch_size: 128, micro_batch_size: 8, precision: bf16}
optimizer:
  lr: 5.0e-5
  part_lr: {vision: 2.0e-6}
  warmup_steps: 100
eval: {max_samples: 1024}
