"""`tiny://FAMILY`: a small, randomly initialised Qwen-VL of the real classes. It needs no download."""

import json
from collections.abc import Sequence
from typing import Any

from ..task import ModelError
from .templates import with_media

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4")
_CONTROLS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
# Tokens that stand inside an answer. As in Qwen's own tokenizers, the first kind is special and the second is not.
_SPECIAL_CONTENT = [f"<|{name}_{side}|>" for name in ("object_ref", "box", "quad") for side in ("start", "end")]
_PLAIN_CONTENT = [f"<{slash}{name}>" for name in ("tool_call", "tool_response", "think") for slash in ("", "/")]
# UTF-8 never holds these bytes, so the content tokens take their ids. Stored runs depend on every id and on the size.
_UNUSED_BYTES = [chr(byte) for byte in (0xC0, 0xC1, *range(0xF5, 0xFF))]
_CHATML = (
    "{%- for message in messages -%}{{ '<|im_start|>' + message.role + '\\n"
    "' + message.content + '<|im_end|>\\n' }}{%- endfor -%}"
    "{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"
)
# These become whole tokens. Any other text is spelled in pieces or bytes.
_WORDS = (
    "system user assistant You are a helpful Describe this in one sentence Write short caption for What does "
    "show Keep it "
    "brief Give line description of what you see Sum up the scene few words Caption briefly In is shown here "
    "Say can be "
    "seen that could stand under Tell me going on Put main content into How would describe Which way shape "
    "move seconds "
    "red green blue yellow purple white circle square triangle at top bottom left right down with and A man woman"
)
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
PATCH_SIZE = 8
_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "patch_size": PATCH_SIZE}


def tiny_tokenizer(corpus: list[str]) -> Any:
    """A Qwen tokenizer in which each word of `corpus` is one token."""
    from tokenizers import AddedToken, pre_tokenizers, trainers
    from transformers import Qwen2Tokenizer

    learner = Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=30000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator(corpus, trainer)
    learned = json.loads(learner.to_str())["model"]
    content = dict(zip(_UNUSED_BYTES, _SPECIAL_CONTENT + _PLAIN_CONTENT, strict=True))
    pieces = sorted(set(learned["vocab"]) - set(_CONTROLS), key=learned["vocab"].get)
    vocabulary = [content.get(piece, piece) for piece in pieces] + _CONTROLS
    tokenizer = Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(vocabulary)},
        merges=[tuple(pair) for pair in learned["merges"]],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=_CONTROLS + _SPECIAL_CONTENT,
    )
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in _PLAIN_CONTENT])
    return tokenizer


def tiny_processor(
    family: str, patch_size: int = PATCH_SIZE, corpus: list[str] | None = None, words: Sequence[str] = ()
) -> Any:
    """`corpus` replaces the usual words, and `words` adds to them."""
    import transformers as hf

    if family not in FAMILIES:
        raise ModelError(f"model.name: there is no tiny://{family}; the families are {', '.join(FAMILIES)}")
    usual = [" " + _WORDS, *_WORDS.split()]
    tokenizer = tiny_tokenizer([*(corpus or usual), *words, *(f" {word}" for word in words)])
    cell, early = (2 * patch_size) ** 2, family.startswith("qwen2")
    pixels = {"patch_size": patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    video = hf.Qwen2VLVideoProcessor if early else hf.Qwen3VLVideoProcessor
    kind = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}.get(family, hf.Qwen3VLProcessor)
    return kind(
        image_processor=hf.Qwen2VLImageProcessor(size={"shortest_edge": cell, "longest_edge": 64 * cell}, **pixels),
        video_processor=video(size={"shortest_edge": cell, "longest_edge": (16 if early else 128) * cell}, **pixels),
        tokenizer=tokenizer,
        chat_template=with_media(
            _CHATML, *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
        ),
    )


def tiny_model(
    family: str, processor: Any, text: dict[str, Any] | None = None, vision: dict[str, Any] | None = None
) -> Any:
    """`text` and `vision` change the sizes."""
    import transformers as hf

    tokenizer = processor.tokenizer
    text, vision = {**_TEXT, "vocab_size": len(tokenizer), **(text or {})}, {**_VISION, **(vision or {})}
    half = text["head_dim"] // 2
    tied = text.pop("tie_word_embeddings", True)
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_section": [half - 2 * (half // 3), half // 3, half // 3],
    }
    text |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    vision["out_hidden_size"] = text["hidden_size"]
    if family == "qwen2_vl":
        vision |= {"embed_dim": vision["hidden_size"], "hidden_size": text["hidden_size"]}
    elif family == "qwen2_5_vl":
        vision |= {"window_size": 4 * vision["patch_size"], "fullatt_block_indexes": [vision["depth"] - 1]}
    else:
        vision = {
            "num_position_embeddings": 64,
            **({"deepstack_visual_indexes": [0]} if family.startswith("qwen3_vl") else {}),
            **vision,
        }
    if family.endswith("_moe"):
        text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} | text
    if family == "qwen3_5_moe":
        text = {"shared_expert_intermediate_size": 64} | text
    if family in ("qwen3_5", "qwen3_5_moe", "qwen4"):
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        text |= {
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
        text["layer_types"] = ["linear_attention"] * (text["num_hidden_layers"] - 1) + ["full_attention"]
    if family == "qwen4":
        text |= {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_head_dim": 32}
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in zip(("vision_start", "vision_end", "image", "video"), _CONTROLS[3:], strict=True)
    }
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)
    model = hf.AutoModelForImageTextToText.from_config(config)
    if hasattr(model.model.visual, "pos_embed"):  # at the stock scale, pixels drown out positions for a short run
        model.model.visual.pos_embed.weight.data.normal_(std=0.3)
    return model
