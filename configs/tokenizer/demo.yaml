# Drawn shapes to 8 x 8 tokens and back. No network needed.
task: tokenizer
data:
  train: [{path: demo://shapes/train, name: shapes}]
  val: [{path: demo://shapes/val, name: shapes}]
  image_size: 64
  num_workers: 0
model: {width: 32, multipliers: [1, 1], blocks: 1, latent_channels: 32, patch_size: 4, attention: false,
        codebook_size: 512, revive_after: 50}
train: {steps: 600, global_batch_size: 16, micro_batch_size: 8, ema: 0.99}
optimizer: {lr: 3.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 300}
eval: {every: 300, batch_size: 50}
log: {every: 50}
