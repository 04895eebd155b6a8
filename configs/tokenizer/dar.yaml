# D-AR's sequential diffusion tokenizer (300M parameters) and its recipe, at 256 px on 8 GPUs or more.
# The sizes are the defaults of `model.dar`. Its checkpoints load through `init_from`. The length is our choice.
task: tokenizer
data:
  train: [{path: datasets/imagenet/train}]
  val: [{path: datasets/imagenet/val}]
  image_size: 256
  num_workers: 4
model: {architecture: dar, codebook_size: 16384, code_dim: 8, revive_after: 0, activation_checkpointing: true}
loss:
  perceptual: lpips_vgg
  perceptual_weight: 0.5
  alignment: {weight: 0.5, teacher: facebook/dinov2-base, layer: 8}
metrics: {inception: download}
train: {epochs: 80, global_batch_size: 512, micro_batch_size: 8, precision: bf16, ema: 0.999}
optimizer: {lr: 2.0e-4, betas: [0.9, 0.95], weight_decay: 0, clip: 1.0, schedule: constant, warmup_steps: 500}
checkpoint: {every: 5000, best: val/rfid}
eval: {every: 10000, batch_size: 50}
log: {every: 100}
