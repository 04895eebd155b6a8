# Three unrelated words on a picture, half of them masked: only reading can tell which. No network needed.
task: mlm
data:
  train: [{path: demo://words/train, name: words}]
  val: [{path: demo://words/val}]
  image_size: 64
  rotation: 5
  mask_rate: 0.5
  max_length: 32
  num_workers: 0
model:
  text: null
  text_config: {hidden_size: 96, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 192,
                hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0, initializer_range: 0.05}
  vocab_size: 2000
  vision: resnet
  vision_config: {embedding_size: 24, hidden_sizes: [32, 64], depths: [1, 1], layer_type: basic}
loss:
  word_in_image_weight: 1.0
train: {steps: 1200, global_batch_size: 32, micro_batch_size: 16}
optimizer: {lr: 1.5e-3, warmup_steps: 50, weight_decay: 0.01}
checkpoint: {every: 400}
eval: {every: 400, batch_size: 50}
log: {every: 50}
