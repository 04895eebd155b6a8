"""`tiny://FAMILY`: a small, randomly initialised Qwen-VL of the real classes. It needs no download."""

import json
from typing import Any

from ..task import ModelError
from .templates import with_media

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen4")
_CONTROLS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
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
_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "patch_size": 8}


def tiny_processor(family: str, patch_size: int = _VISION["patch_size"], corpus: list[str] | None = None) -> Any:
    import transformers as hf
    from tokenizers import pre_tokenizers, trainers

    if family not in FAMILIES:
        raise ModelError(f"model.name: there is no tiny://{family}; the families are {', '.join(FAMILIES)}")
    learner = hf.Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=30000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator(corpus or [" " + _WORDS, *_WORDS.split()], trainer)
    learned = json.loads(learner.to_str())["model"]
    vocabulary = sorted(set(learned["vocab"]) - set(_CONTROLS), key=learned["vocab"].get)
    tokenizer = hf.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(vocabulary + _CONTROLS)},
        merges=[tuple(pair) for pair in learned["merges"]],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=_CONTROLS,
    )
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
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    if family in ("qwen3_5", "qwen4"):
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        text |= {
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
        text["layer_types"] = ["linear_attention", "full_attention"]
    if family == "qwen4":
        text |= {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_head_dim": 32}
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in zip(("vision_start", "vision_end", "image", "video"), _CONTROLS[3:], strict=True)
    }
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    model = hf.AutoModelForImageTextToText.from_config(config)
    if hasattr(model.model.visual, "pos_embed"):  # at the stock scale, pixels drown out positions for a short run
        model.model.visual.pos_embed.weight.data.normal_(std=0.3)
    return model
