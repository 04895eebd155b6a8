# Draws 18 classes of shapes as 4 x 4 tokens. No network needed.
# The first launch also trains a tokenizer, and encodes the drawings with it.
task: generator
prepare: {tokenizer: configs/tokenizer/drawings.yaml, pictures: demo://drawings/train}
data:
  train: [{path: datasets/drawings-tokens, name: drawings}]
  val: [{path: demo://drawings/val, name: drawings}]
  image_size: 64
  num_workers: 0
model: {tokenizer: runs/tokenizer_drawings, layers: 2, width: 96, heads: 3, dropout: 0}
metrics: {guidance: 1.1, temperature: 0.6, grid_classes: 18}
train: {steps: 700, global_batch_size: 64, micro_batch_size: 64}
optimizer: {kind: muon, lr: 6.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 350}
eval: {every: 0, batch_size: 72}
log: {every: 50}
