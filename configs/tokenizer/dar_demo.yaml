# Drawn shapes to a sequence of 8 tokens, which a diffusion decoder reads in 4 groups. No network needed.
# So short a run needs the shortcuts, Muon, and groups that all work at high noise: see docs/tokenizers.md.
task: tokenizer
data:
  train: [{path: demo://shapes/train, name: shapes}]
  val: [{path: demo://shapes/val, name: shapes}]
  image_size: 32
  num_workers: 0
model:
  architecture: dar
  codebook_size: 64
  revive_after: 50
  dar: {tokens: 8, groups: 4, head_dim: 32, encoder_patch_size: 8, encoder_width: 64, encoder_layers: 1,
        decoder_width: 64, decoder_layers: 1, denoiser_patch_size: 8, denoiser_width: 64, denoiser_layers: 2,
        shortcuts: true, data_mean: -0.7, data_std: 0.3, time_shift: 24}
train: {steps: 1800, global_batch_size: 48, micro_batch_size: 24, ema: 0.98}
optimizer: {kind: muon, lr: 6.0e-3, warmup_steps: 30, schedule: linear}
checkpoint: {every: 600}
eval: {every: 600, batch_size: 50}
log: {every: 50}
