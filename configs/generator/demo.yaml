# Draws 18 classes of shapes as 8 x 8 tokens. No network needed.
# The first launch also trains the tokenizer's demo, unless it has been run, and encodes the drawings with it.
task: generator
prepare: {tokenizer: configs/tokenizer/demo.yaml, pictures: demo://drawings/train}
data:
  train: [{path: datasets/drawings-tokens, name: drawings}]
  val: [{path: demo://drawings/val, name: drawings}]
  image_size: 64
  num_workers: 0
model: {tokenizer: runs/tokenizer_demo, layers: 2, width: 96, heads: 3, dropout: 0}
metrics: {guidance: 2.0, grid_classes: 18}
train: {steps: 1000, global_batch_size: 32, micro_batch_size: 16}
optimizer: {kind: muon, lr: 6.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 500}
eval: {every: 500, batch_size: 72}
log: {every: 50}
