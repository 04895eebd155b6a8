# Qwen3-VL-2B on img2dataset-style caption shards, for one GPU or several under DDP.
task: vlm
model: {name: Qwen/Qwen3-VL-2B-Instruct, export_dtype: bf16}
data:
  train: [{path: datasets/captions/train, name: captions}]
  val: [{path: datasets/captions/val, name: captions}]
  max_pixels: 262144  # 512 x 512: at most 256 tokens an image
train: {steps: 10000, global_batch_size: 256, micro_batch_size: 16, precision: bf16}
optimizer:
  lr: 1.0e-5
  part_lr: {vision: 0, connector: 5.0e-5}
  warmup_steps: 300
  weight_decay: 0.1
checkpoint: {every: 1000, best: val/loss}
eval: {every: 1000, max_samples: 2048, generate_samples: 256}
