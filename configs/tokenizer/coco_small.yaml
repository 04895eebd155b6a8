# 1,200 photographs at 64 px, as 8 x 8 tokens from 1,024 codes: the figure in docs/results.md.
# Point `data.train.0.path` and `data.val.0.path` at the image folder.
task: tokenizer
data:
  train: [{path: datasets/coco-small/images, name: coco, take: 1000}]
  val: [{path: datasets/coco-small/images, name: coco, skip: 1000}]
  image_size: 64
  num_workers: 1
model: {width: 64, multipliers: [1], blocks: 1, latent_channels: 32, patch_size: 8, attention: false,
        codebook_size: 1024, revive_after: 50}
train: {steps: 3000, global_batch_size: 16, micro_batch_size: 16, ema: 0.99}
optimizer: {lr: 2.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 1000}
eval: {every: 500, batch_size: 50}
log: {every: 50}
