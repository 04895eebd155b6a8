# The same with LoRA on the language model and a fully trained connector, under DDP on 8 to 64 GPUs.
base: qwen3_vl_8b_video_full.yaml
model:
  lora: {rank: 64, alpha: 128, export: adapter}
train: {parallel: ddp}
optimizer:
  lr: 1.0e-4
  part_lr: {vision: 0, connector: 2.0e-5}
  weight_decay: 0
