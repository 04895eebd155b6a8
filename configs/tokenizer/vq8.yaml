# LlamaGen's VQ-8 (70,109,835 parameters): 32 x 32 tokens at 256 px.
base: vq16.yaml
model: {multipliers: [1, 2, 2, 4]}
