# Qwen3-VL-2B on img2dataset-style caption shards, under DDP. A step's 64 micro-batches suit 1 to 64 GPUs.
task: vlm
model: {name: Qwen/Qwen3-VL-2B-Instruct, export_dtype: bf16}
data:
  train: [{path: datasets/captions/train, name: captions}]
  val: [{path: datasets/captions/val, name: captions}]
  max_pixels: 262144  # 512 x 512: at most 256 tokens an image
  max_length: 512  # the picture, the prompt and a caption of at most 127 tokens
train: {steps: 5000, global_batch_size: 512, micro_batch_size: 8, precision: bf16}
optimizer:
  lr: 1.0e-5
  part_lr: {vision: 0, connector: 5.0e-5}
  warmup_steps: 150
  weight_decay: 0.1
checkpoint: {every: 500, best: val/loss}
eval: {every: 500, batch_size: 16, max_samples: 2048, generate_samples: 256}
