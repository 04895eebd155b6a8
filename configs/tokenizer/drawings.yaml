# The tokenizer of the generator's demo: drawn shapes to only 4 x 4 tokens, which a generator learns in a minute.
base: demo.yaml
model: {width: 48, latent_channels: 48, patch_size: 8, codebook_size: 1024, code_dim: 16}
train: {steps: 600, global_batch_size: 24, micro_batch_size: 24, ema: 0.98}
optimizer: {kind: muon, lr: 5.0e-3}
eval: {every: 0}
