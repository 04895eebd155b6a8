# LlamaGen's B generator (111M parameters) and its recipe, on ImageNet at 256 px, for 8 GPUs. Write the shards first:
#   accelerate launch -m tools.encode runs/tokenizer_vq16 datasets/imagenet/train datasets/imagenet-tokens --crops 5 --flip
task: generator
data:
  train: [{path: datasets/imagenet-tokens}]
  val: [{path: datasets/imagenet/val}]  # pictures, not tokens: the FID compares a sample with each of them
  image_size: 256
  num_workers: 2
model: {tokenizer: runs/tokenizer_vq16, layers: 12, width: 768, heads: 12, dropout: 0.1, class_dropout: 0.1}
metrics: {inception: download, guidance: 2.0}
train: {epochs: 300, global_batch_size: 256, micro_batch_size: 32, precision: bf16}
optimizer: {lr: 1.0e-4, betas: [0.9, 0.95], weight_decay: 0.05, clip: 1.0, schedule: constant}
checkpoint: {every: 5000, best: val/fid}
eval: {every: 50000, batch_size: 64}
log: {every: 100}
