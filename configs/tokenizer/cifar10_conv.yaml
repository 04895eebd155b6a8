# CIFAR-10 as 4 x 4 tokens from 256 codes: one side of the comparison in docs/tokenizers.md.
task: tokenizer
data:
  train: [{path: datasets/cifar10/train-*.parquet, name: cifar10}]
  val: [{path: datasets/cifar10/test-*.parquet, name: cifar10}]
  image_size: 32
  num_workers: 0
model: {width: 64, multipliers: [1], blocks: 2, latent_channels: 32, patch_size: 8, attention: false,
        codebook_size: 256, revive_after: 50}
train: {steps: 400, global_batch_size: 64, micro_batch_size: 64, ema: 0.98}
optimizer: {lr: 2.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 200}
eval: {every: 0, max_samples: 200, batch_size: 100}
log: {every: 100}
