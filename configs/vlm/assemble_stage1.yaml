# A new VLM, stage 1: only the connector between SigLIP2 and SmolLM2 learns, from captions.
task: vlm
model:
  vision_encoder: google/siglip2-base-patch16-224
  language_model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_tiles: 4
data:
  train: [{path: datasets/coco-small/train, name: coco}]
  val: [{path: datasets/coco-small/val, name: coco}]
  max_pixels: 50176  # one tile beside the thumbnail
  num_workers: 1
train: {steps: 250, global_batch_size: 4, micro_batch_size: 4}  # on so few captions, more steps beat a larger batch
optimizer:
  lr: 1.0e-3
  part_lr: {vision: 0, language: 0}
  warmup_steps: 20
  schedule: linear
checkpoint: {every: 50}
eval: {every: 0, batch_size: 8, max_samples: 200}
metrics: {max_new_tokens: 24}
