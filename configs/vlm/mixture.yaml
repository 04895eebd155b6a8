# Captions, image and video conversations and text in one run, packed. A weight is the chance of a draw.
base: qwen3_vl_2b_captions.yaml
model: {activation_checkpointing: true}
data:
  train:
    - {path: datasets/captions/train, name: captions, weight: 3, max_pixels: 131072}
    - {path: datasets/instructions/train.json, root: datasets/instructions/media, name: images, weight: 4, holdout: 0.005}
    - {path: datasets/video/train.jsonl, root: datasets/video/clips, name: videos, weight: 2, frames: 16, holdout: 0.005}
    - {path: datasets/text/chat.jsonl, name: text, weight: 1}
  val: [{path: datasets/captions/val, name: captions, max_pixels: 131072}]
  max_pixels: 1048576
  video_max_pixels: 4194304
  max_length: 8192
  pack_tokens: 8192
train: {steps: 2500, global_batch_size: 64, micro_batch_size: 1}  # the batch sizes count packed rows
eval: {batch_size: 4}
