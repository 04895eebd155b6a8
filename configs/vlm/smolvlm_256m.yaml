# SmolVLM-256M with LoRA on captions. It is small enough for a CPU.
task: vlm
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: [{path: datasets/coco-small/train, name: coco}]
  val: [{path: datasets/coco-small/val, name: coco}]
  system: ""
  max_pixels: 262144  # one tile of 512 px: 64 tokens an image
  num_workers: 1
train: {steps: 125, global_batch_size: 8, micro_batch_size: 4}
optimizer:
  lr: 4.0e-4
  part_lr: {vision: 0, connector: 0}
  warmup_steps: 8
checkpoint: {every: 25}
eval: {every: 0, batch_size: 8, max_samples: 200, generate_samples: 200}
metrics: {max_new_tokens: 32}
log: {every: 5}
