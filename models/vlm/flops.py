"""The matrix work that a training step needs, for MFU.

Padding, recomputation and sampling do not count, logits count for targets only, and a shared prompt counts once.
A product costs 2 operations a weight and token. So does the gradient of its input, and that of its weight.
"""

from collections import Counter
from typing import TYPE_CHECKING

from torch import nn

from ..task import Batch
from .attention import Segments
from .inputs import TEXT, token_kinds
from .rows import plan_row
from .trees import separate_rows

if TYPE_CHECKING:
    from .task import VLMTask


def training_flops(task: "VLMTask", batch: Batch) -> float:
    model, host, text = task.model, batch["host"], task.text_config
    if task.shares_prompts:
        row = plan_row(model, host, share_openings=True)
        segments, copies = Segments(row.segments, host["input_ids"].device, row.parents), 1.0
    else:
        lengths = separate_rows(host).lengths
        segments, copies = Segments(lengths, host["input_ids"].device), len(lengths) / len(host["lengths"])
    patches = task.family.patch_counts(model, host, batch["media"])
    tokens = {
        "language": sum(segments.lengths),
        "head": int((host["labels"] >= 0).sum()),
        "vision": copies * sum(patches),
        "connector": copies * int((token_kinds(model.config, host["input_ids"]) != TEXT).sum()),
    }
    weights, trained = _weights_a_token(task)
    forward = {part: 2 * weights[part] * count for part, count in tokens.items()}

    # Attention is two products for each pair of a query and a key that it sees.
    pairs = sum(own * (keys - own / 2) for own, keys in zip(segments.lengths, segments.key_lengths, strict=True))
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    attention = {"language": 4 * pairs * text.num_attention_heads * head_size * kinds.count("full_attention")}
    if vision := getattr(model.config, "vision_config", None):
        width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", 0)
        depth = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 0)
        attention["vision"] = 4 * copies * sum(count**2 for count in patches) * width * depth

    total, has_gradient = 0.0, False
    for part in ("vision", "connector", "language", "head"):  # gradients flow back as far as the first trained part
        has_gradient = has_gradient or trained[part] > 0
        passes = 1 + (task.reference is not None or (task.reference_is_self and part in ("language", "head")))
        total += forward[part] * (passes + has_gradient) + 2 * trained[part] * tokens[part]
        total += attention.get(part, 0) * (passes + 2 * has_gradient)
    return total


def _weights_a_token(task: "VLMTask") -> tuple[Counter[str], Counter[str]]:
    """For each part, the weights that multiply one token, and how many of those train."""
    weights: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    text, head = task.text_config, task.model.get_output_embeddings()
    for path, module in task.model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or isinstance(module, nn.Embedding):
                continue
            part, size = "head" if module is head else task.family.part_of(f"{path}.{name}"), weight.numel()
            if path.endswith(".experts"):
                size = size // len(weight) * text.num_experts_per_tok
            weights[part] += size
            trained[part] += size * weight.requires_grad
    return weights, trained
