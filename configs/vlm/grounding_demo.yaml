# A tiny Qwen3-VL learns to give the box of a named shape among three, in pictures of varied sizes. No network needed.
task: vlm
model:
  name: tiny://qwen3_vl
  tiny: {words: [Find, bbox, '[{"', '":', "[", "]}]"]}  # one token each, which keeps the answers short
data:
  train:
    - {path: demo://scenes/train, name: scenes}
    - {path: demo://one_shape/train, name: one_shape}  # an easier case, in which it first learns where things are
  val: [{path: demo://scenes/val, name: scenes}]
  independent_questions: true
  system: ""
  max_pixels: 6400
  num_workers: 0
train: {steps: 1000, global_batch_size: 16, micro_batch_size: 16}
optimizer: {kind: muon, lr: 3.0e-3, warmup_steps: 30, weight_decay: 0.01, schedule: wsd, decay_ratio: 0.3}
checkpoint: {every: 500}
eval: {every: 500, batch_size: 25, generate_samples: 300}
metrics: {max_new_tokens: 36, scores: [box_accuracy]}
log: {every: 50}
