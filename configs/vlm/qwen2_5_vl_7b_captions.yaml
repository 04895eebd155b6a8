# Qwen2.5-VL-7B on caption shards, sharded over 8 to 64 GPUs. The batch sizes count packed rows.
base: qwen3_vl_2b_captions.yaml
model: {name: Qwen/Qwen2.5-VL-7B-Instruct, activation_checkpointing: true}
data: {max_pixels: 200704, pack_tokens: 8192}  # 448 x 448: at most 256 tokens an image
train: {steps: 2500, global_batch_size: 64, micro_batch_size: 1, parallel: fsdp}
