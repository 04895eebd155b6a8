# GRPO of Qwen3-VL-2B on questions with short reference answers, under DDP. A step's 64 micro-batches suit 1 to 64 GPUs.
# Batch sizes count prompts. Only the adapters train, so the KL term's reference is the model with them switched off.
task: vlm
model:
  name: Qwen/Qwen3-VL-2B-Instruct
  lora: {rank: 64, alpha: 128}
  activation_checkpointing: true
  export_dtype: bf16
data:
  train: [{path: datasets/questions/train, name: questions}]
  val: [{path: datasets/questions/val, name: questions}]
  system: Answer with a single word or a short phrase.
  max_pixels: 589824  # 768 x 768: at most 576 tokens an image
  max_length: 1024  # the prompt
loss:
  objective: grpo
  rewards: {exact_match: 1}
  group_size: 8
  max_new_tokens: 64
  kl_weight: 0.02
train: {steps: 500, global_batch_size: 256, micro_batch_size: 4, precision: bf16}
optimizer:
  lr: 1.0e-5
  part_lr: {vision: 0, connector: 0}
  warmup_steps: 20
  weight_decay: 0
checkpoint: {every: 50}
eval: {every: 50, batch_size: 4, max_samples: 512, generate_samples: 512}
metrics: {scores: [exact_match], max_new_tokens: 64}
