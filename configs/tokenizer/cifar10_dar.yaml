# CIFAR-10 as a sequence of 64 tokens from 1,024 codes: the other side of the comparison in docs/tokenizers.md.
task: tokenizer
data:
  train: [{path: datasets/cifar10/train-*.parquet, name: cifar10}]
  val: [{path: datasets/cifar10/test-*.parquet, name: cifar10}]
  image_size: 32
  num_workers: 0
model:
  architecture: dar
  codebook_size: 1024
  revive_after: 200
  dar: {tokens: 64, groups: 8, head_dim: 32, encoder_patch_size: 4, encoder_width: 64, encoder_layers: 1,
        decoder_width: 64, decoder_layers: 1, denoiser_patch_size: 4, denoiser_width: 64, denoiser_layers: 2,
        shortcuts: true, data_std: 0.3, time_shift: 12}
train: {steps: 7000, global_batch_size: 32, micro_batch_size: 32, ema: 0.99}
optimizer: {kind: muon, lr: 4.0e-3, warmup_steps: 100, schedule: linear}
checkpoint: {every: 1000}
eval: {every: 1000, max_samples: 200, batch_size: 100}
log: {every: 100}
