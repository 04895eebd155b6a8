# The generator of the comparison in docs/tokenizers.md. Its first launch trains the tokenizer and encodes the pictures.
task: generator
prepare: {tokenizer: configs/tokenizer/cifar10_conv.yaml, pictures: datasets/cifar10/train-*.parquet}
data:
  train: [{path: datasets/cifar10-conv-tokens, name: cifar10}]
  val: [{path: datasets/cifar10/test-*.parquet, name: cifar10}]
  image_size: 32
  num_workers: 0
model: {tokenizer: runs/tokenizer_cifar10_conv, layers: 2, width: 96, heads: 3, dropout: 0.1}
metrics: {guidance: 2.0}
train: {steps: 1500, global_batch_size: 64, micro_batch_size: 64}
optimizer: {kind: muon, lr: 4.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 500}
eval: {every: 500, max_samples: 200, batch_size: 100}
log: {every: 100}
