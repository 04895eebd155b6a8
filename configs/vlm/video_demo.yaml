# The same tiny model learns which way a shape moves, from generated mp4 clips.
base: demo.yaml
data:
  train: [{path: demo://motion/train, name: motion}]
  val: [{path: demo://motion/val, name: motion}]
  system: ""
  frames: 8
train: {steps: 500}
