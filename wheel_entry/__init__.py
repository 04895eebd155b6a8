"""Triptych: reference training for VLMs, image tokenizers and image-conditioned BERT."""
