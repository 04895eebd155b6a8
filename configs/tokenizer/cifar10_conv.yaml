# CIFAR-10 as 8 x 8 tokens from 1,024 codes: one side of the comparison in docs/tokenizers.md.
task: tokenizer
data:
  train: [{path: datasets/cifar10/train-*.parquet, name: cifar10}]
  val: [{path: datasets/cifar10/test-*.parquet, name: cifar10}]
  image_size: 32
  num_workers: 0
model: {width: 48, multipliers: [1], blocks: 2, latent_channels: 32, patch_size: 4, attention: false,
        codebook_size: 1024, revive_after: 200}
train: {steps: 7000, global_batch_size: 32, micro_batch_size: 32, ema: 0.99}
optimizer: {lr: 2.0e-3, warmup_steps: 100, schedule: linear}
checkpoint: {every: 1000}
eval: {every: 1000, max_samples: 200, batch_size: 100}
log: {every: 100}
