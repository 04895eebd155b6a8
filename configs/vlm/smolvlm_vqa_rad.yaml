# SmolVLM-256M with LoRA on VQA-RAD's radiology questions. docs/results.md shows how the two files are made.
base: smolvlm_256m.yaml
data:
  train: [{path: datasets/vqa-rad/by_picture.jsonl, root: datasets/vqa-rad/images, name: vqa_rad}]
  val: [{path: datasets/vqa-rad/closed.jsonl, root: datasets/vqa-rad/images, name: closed}]
  independent_questions: true  # a picture is encoded once for all its questions
train: {epochs: 1, global_batch_size: 2, micro_batch_size: 2}
optimizer: {schedule: linear}
eval: {max_samples: null, generate_samples: 1000}
metrics: {max_new_tokens: 8, scores: [vqa_accuracy]}
