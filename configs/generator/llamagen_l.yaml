# LlamaGen's L generator (343M parameters). On a D-AR tokenizer, use its rising guidance:
#   metrics.guidance=1.2 metrics.final_guidance=8.0
base: llamagen_b.yaml
model: {layers: 24, width: 1024, heads: 16}
