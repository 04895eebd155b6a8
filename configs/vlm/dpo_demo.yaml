# A tiny Qwen3-VL learns from pairs alone to prefer a drawing's true caption to one with a wrong word. No network needed.
task: vlm
model: {name: tiny://qwen3_vl}
data:
  train: [{path: demo://shape_pairs/train, name: pairs}]
  val: [{path: demo://shape_pairs/val, name: pairs}]
  max_pixels: 4096
  num_workers: 0
# The model starts at random, so the supervised term teaches it to speak. A pretrained model needs less of it, or none.
loss: {objective: dpo, beta: 0.5, sft_weight: 1.0}
train: {steps: 400, global_batch_size: 16, micro_batch_size: 16}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 0.01}
checkpoint: {every: 200}
eval: {every: 100, batch_size: 50, generate_samples: 16}
metrics: {max_new_tokens: 16}
log: {every: 25}
