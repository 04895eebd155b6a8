# Scene-text pre-training at full size, on 8 GPUs: BERT reads the words through a ResNet-50 pyramid.
# `prepare SynthText/gt.mat datasets/synthtext --format arrow` writes the two Arrow files.
task: mlm
model: {text: google-bert/bert-base-uncased, vision: microsoft/resnet-50, cross_layers: 4}
data:
  train: [{path: datasets/synthtext}]
  val: [{path: datasets/synthtext}]
  image_size: 512
  rotation: 20
  max_length: 64
loss: {contrastive_weight: 1.0, word_in_image_weight: 1.0}
train: {steps: 120000, global_batch_size: 512, micro_batch_size: 64, precision: bf16}
optimizer: {lr: 1.0e-4, weight_decay: 0.01, warmup_steps: 2500, schedule: linear}
checkpoint: {every: 2000, best: val/word_accuracy, best_mode: max}
eval: {every: 2000, max_samples: 5000}
log: {every: 100}
