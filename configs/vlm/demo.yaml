# A tiny Qwen3-VL learns to name the colour, shape and corner of a drawing. No network needed.
task: vlm
model: {name: tiny://qwen3_vl}
data:
  train: [{path: demo://shapes/train, name: shapes}]
  val: [{path: demo://shapes/val, name: shapes}]
  max_pixels: 4096
  num_workers: 0
train: {steps: 500, global_batch_size: 16, micro_batch_size: 8}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 0.01}
checkpoint: {every: 250}
eval: {every: 250, batch_size: 50, generate_samples: 200}
metrics: {max_new_tokens: 16}
log: {every: 25}
