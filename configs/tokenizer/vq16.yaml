# LlamaGen's VQ-16 (71,883,403 parameters) and its recipe, at 256 px on 8 GPUs.
# Its checkpoints load through `init_from`. To train from scratch, `model.shortcuts=true` converges faster.
task: tokenizer
data:
  train: [{path: datasets/imagenet/train}]
  val: [{path: datasets/imagenet/val}]
  image_size: 256
  num_workers: 4
model: {width: 128, multipliers: [1, 1, 2, 2, 4], codebook_size: 16384, code_dim: 8, shortcuts: false}
loss:
  perceptual: lpips_vgg
  gan: {weight: 0.5, start_step: 20000, ramp_steps: 1000}
metrics: {inception: download}
train: {epochs: 40, global_batch_size: 128, micro_batch_size: 16, precision: bf16, ema: 0.9999}
optimizer: {lr: 1.0e-4, schedule: constant, warmup_steps: 500}
checkpoint: {every: 5000, best: val/rfid}
eval: {every: 10000}
log: {every: 100}
