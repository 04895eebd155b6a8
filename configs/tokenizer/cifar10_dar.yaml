# CIFAR-10 as a sequence of 16 tokens from 256 codes: the other side of the comparison in docs/tokenizers.md.
task: tokenizer
data:
  train: [{path: datasets/cifar10/train-*.parquet, name: cifar10}]
  val: [{path: datasets/cifar10/test-*.parquet, name: cifar10}]
  image_size: 32
  num_workers: 0
model:
  architecture: dar
  codebook_size: 256
  revive_after: 50
  dar: {tokens: 16, groups: 4, head_dim: 32, encoder_patch_size: 8, encoder_width: 64, encoder_layers: 1,
        decoder_width: 64, decoder_layers: 1, denoiser_patch_size: 8, denoiser_width: 64, denoiser_layers: 2,
        shortcuts: true, data_std: 0.3, time_shift: 12}
train: {steps: 400, global_batch_size: 64, micro_batch_size: 64, ema: 0.98}
optimizer: {kind: muon, lr: 6.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 200}
eval: {every: 0, max_samples: 200, batch_size: 100}
log: {every: 100}
