# DPO of Qwen3-VL-8B on preference pairs, under DDP. A step's 64 micro-batches suit 1 to 64 GPUs.
# Only the adapters train, so the reference is the same model with them switched off, and takes no memory.
task: vlm
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 64, alpha: 128}
  activation_checkpointing: true
  export_dtype: bf16
data:
  train: [{path: datasets/pairs/train, name: pairs}]
  val: [{path: datasets/pairs/val, name: pairs}]
  max_pixels: 589824  # 768 x 768: at most 576 tokens an image
  max_length: 2048  # the prompt with either answer
loss: {objective: dpo, beta: 0.1}
train: {steps: 1000, global_batch_size: 128, micro_batch_size: 2, precision: bf16}
optimizer:
  lr: 1.0e-5
  part_lr: {vision: 0, connector: 0}
  warmup_steps: 50
  weight_decay: 0
checkpoint: {every: 100, best: val/loss}
eval: {every: 100, batch_size: 4, max_samples: 1024, generate_samples: 64}
