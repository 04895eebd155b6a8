# Pretrained BERT and a frozen pretrained ViT, on photographs with captions.
task: mlm
model: {text: google-bert/bert-base-uncased, vision: google/vit-base-patch16-224}
data:
  train: [{path: datasets/coco}]
  val: [{path: datasets/coco}]
  captions: random
  image_size: 224
  rotation: 0
  max_length: 128
train: {steps: 10000, global_batch_size: 64, micro_batch_size: 16}
optimizer:
  lr: 3.0e-5
  part_lr: {vision: 0, connector: 2.0e-4}
  weight_decay: 0.01
  warmup_steps: 200
eval: {max_samples: 2000}
