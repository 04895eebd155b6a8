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
  rewards: {exact_match: 1, rouge_l: 1}  # the second also tells wrong answers apart
  supervised_steps: 100
  group_size: 8
  max_new_tokens: 10
  entropy_weight: 0.03  # without it the model settles on one name for two shapes before it can tell them apart
train: {steps: 300, global_batch_size: 16, micro_batch_size: 16}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 0.01}
checkpoint: {every: 100}
eval: {every: 100, batch_size: 50, generate_samples: 200}
metrics: {max_new_tokens: 10}
log: {every: 25}
