"""Which way is better for a validation figure, as far as the words of its name tell."""

import re

_LOWER = {"perplexity", "fid", "rfid", "gfid", "frechet", "lpips", "mse", "error", "kl", "cut"}
_HIGHER = {"accuracy", "recall", "precision", "f1", "reward", "agreement", "psnr", "ssim", "codebook"}


def higher_is_better(metric: str) -> bool | None:
    """`metric` comes without `val/` and its source, as in `loss/text` or `word_accuracy`. None: the name is unknown."""
    words = re.split(r"[/_@]", metric)
    if "loss" in words:
        return False
    for word in words:
        if word in _LOWER | _HIGHER:
            return word in _HIGHER
    return None
