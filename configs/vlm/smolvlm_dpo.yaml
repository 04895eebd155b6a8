# DPO of SmolVLM-256M with LoRA, on pairs of a true and a subtly false caption. It is small enough for a CPU.
task: vlm
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: [{path: datasets/sugarcrepe/train.jsonl, name: sugarcrepe}]
  val: [{path: datasets/sugarcrepe/val.jsonl, name: sugarcrepe}]
  system: ""
  max_pixels: 262144  # one tile of 512 px: 64 tokens an image
  num_workers: 0
loss: {objective: dpo, beta: 0.1}
train: {steps: 16, global_batch_size: 8, micro_batch_size: 4}
optimizer:
  lr: 3.0e-4
  part_lr: {vision: 0, connector: 0}
  warmup_steps: 2
checkpoint: {every: 4}
eval: {every: 0, batch_size: 4, generate_samples: 0}
log: {every: 2}
