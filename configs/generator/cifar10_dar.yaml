# The same generator on the codes of the D-AR tokenizer.
base: cifar10_conv.yaml
prepare: {tokenizer: configs/tokenizer/cifar10_dar.yaml}
data:
  train: [{path: datasets/cifar10-dar-tokens, name: cifar10}]
model: {tokenizer: runs/tokenizer_cifar10_dar}
