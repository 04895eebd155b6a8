# A tiny Qwen3-VL is half trained on captions, and then improves from rewards alone. No network needed.
# Compare val/exact_match at the last supervised step with that at the end.
task: vlm
model: {name: tiny://qwen3_vl}
data:
  train: [{path: demo://shapes/train, name: shapes}]
  val: [{path: demo://shapes/val, name: shapes}]
  max_pixels: 4096
  num_workers: 0
loss:
  objective: grpo
  rewards: {exact_match: 1}
  supervised_steps: 150
  group_size: 8
  max_new_tokens: 10
train: {steps: 450, global_batch_size: 16, micro_batch_size: 16}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 0.01}
checkpoint: {every: 150}
eval: {every: 75, batch_size: 50, generate_samples: 200}
metrics: {max_new_tokens: 10}
log: {every: 25}
