# Finite scalar quantization: 64,000 codes with no codebook to learn.
base: vq16.yaml
model: {quantizer: fsq, levels: [8, 8, 8, 5, 5, 5], shortcuts: true}
