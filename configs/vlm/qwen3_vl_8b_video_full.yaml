# Qwen3-VL-8B on video conversations, fully tuned under FSDP2 on 8 to 64 GPUs. The batch sizes count packed rows.
task: vlm
model: {name: Qwen/Qwen3-VL-8B-Instruct, activation_checkpointing: true, export_dtype: bf16}
data:
  train: [{path: datasets/video/train.jsonl, root: datasets/video/clips, holdout: 0.005}]
  frame_sampling: fps
  fps: 2
  frames: 64
  video_max_pixels: 12582912  # at most 6,144 tokens a video
  max_pixels: 1048576
  max_length: 8192
  pack_tokens: 8192  # so that no GPU waits for another's longer clip
  lanes: 64  # so that a run can move between 8, 16, 32 and 64 GPUs
train: {epochs: 1, global_batch_size: 64, micro_batch_size: 1, parallel: fsdp, precision: bf16}
optimizer:
  lr: 1.0e-5
  part_lr: {vision: 2.0e-6}
  warmup_steps: 100
  weight_decay: 0.1
checkpoint: {every: 250}
eval: {every: 250, max_samples: 256}
metrics: {max_new_tokens: 128}
