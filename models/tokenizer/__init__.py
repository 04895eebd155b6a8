"""The VQ image tokenizer: its network, quantizers, losses and files."""
