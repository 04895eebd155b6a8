# Qwen3-VL-2B with LoRA, for one GPU and a few thousand rows. The how-tos in docs/ build on it.
task: vlm
model:
  name: Qwen/Qwen3-VL-2B-Instruct
  lora: {rank: 16, alpha: 32}
  activation_checkpointing: true
  export_dtype: bf16
data:
  train: [{path: datasets/mine/train}]
  val: [{path: datasets/mine/val}]
  max_pixels: 524288  # at most 512 tokens an image
train: {epochs: 1, global_batch_size: 16, micro_batch_size: 4, precision: bf16}
optimizer:
  lr: 1.0e-4
  part_lr: {vision: 0, connector: 0}
  warmup_ratio: 0.05
checkpoint: {every: 200}
eval: {every: 200, max_samples: 512, generate_samples: 256}
