"""A new VLM from a pretrained vision encoder and language model, as a stock LLaVA-OneVision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..loading import from_pretrained, quiet_loading
from ..task import ModelError
from .settings import VLMConfig
from .templates import with_media


def assemble_processor(config: VLMConfig) -> Any:
    import transformers as hf

    vision = _vision_config(config)
    own = from_pretrained(hf.AutoImageProcessor, config.vision_encoder or "", "model.vision_encoder")
    tokenizer = from_pretrained(
        hf.AutoTokenizer, config.language_model or "", "model.language_model",
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>"},
    )  # fmt: skip
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side, has_class_token = vision.image_size, vision.model_type == "clip_vision_model"
    pixels = {"size": {"height": side, "width": side}, "image_mean": own.image_mean, "image_std": own.image_std}
    grids = [
        [rows * side, columns * side]
        for rows in range(1, config.max_tiles + 1)
        for columns in range(1, config.max_tiles // rows + 1)
    ]
    return hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(image_grid_pinpoints=grids, **pixels),
        video_processor=hf.LlavaOnevisionVideoProcessor(**pixels),
        tokenizer=tokenizer,
        num_image_tokens=(side // vision.patch_size) ** 2 + has_class_token,
        vision_feature_select_strategy="default" if has_class_token else "full",
        chat_template=tokenizer.chat_template and with_media(tokenizer.chat_template, "<image>\n", "<video>\n"),
    )


def assemble_model(config: VLMConfig, processor: Any, load: Callable[..., Any] = from_pretrained) -> Any:
    import transformers as hf

    shape = _vision_config(config)
    tower_class = hf.CLIPVisionModel if shape.model_type == "clip_vision_model" else hf.SiglipVisionModel
    with quiet_loading():  # the encoder's folder also holds a text tower, which is meant to be left
        tower = load(tower_class, config.vision_encoder or "", "model.vision_encoder", config=shape)
    language = load(hf.AutoModelForCausalLM, config.language_model or "", "model.language_model")
    if (known := language.get_input_embeddings().num_embeddings) < len(processor.tokenizer):
        language.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        for table in (language.get_input_embeddings().weight.data, language.get_output_embeddings().weight.data):
            table[known:] = table[:known].float().mean(0)  # an average token is never a likely one
    whole = hf.LlavaOnevisionConfig(
        vision_config=tower.config, text_config=language.config,
        image_token_index=processor.image_token_id, video_token_index=processor.video_token_id,
        image_grid_pinpoints=processor.image_processor.image_grid_pinpoints,
        vision_feature_layer=-2, vision_feature_select_strategy=processor.vision_feature_select_strategy,
        tie_word_embeddings=language.config.tie_word_embeddings,
    )  # fmt: skip
    with torch.device("meta"):
        model = hf.LlavaOnevisionForConditionalGeneration(whole)
    model.model.vision_tower, model.config.vision_config = tower, tower.config
    model.model.language_model, model.config.text_config = language.base_model, language.config
    model.lm_head, model.generation_config = language.get_output_embeddings(), language.generation_config
    model.model.multi_modal_projector = type(model.model.multi_modal_projector)(whole)
    newline = processor.tokenizer.encode("\n", add_special_tokens=False)[-1]
    model.model.image_newline = nn.Parameter(language.get_input_embeddings().weight[newline].detach().float().clone())
    return model


def _vision_config(config: VLMConfig) -> Any:
    from transformers import AutoConfig

    with quiet_loading():
        found = from_pretrained(AutoConfig, config.vision_encoder or "", "model.vision_encoder")
    vision = getattr(found, "vision_config", found)
    if vision.model_type not in ("siglip_vision_model", "clip_vision_model"):
        raise ModelError(f"model.vision_encoder must be a fixed-resolution SigLIP or CLIP, not {vision.model_type}")
    vision.vision_use_head = False
    return vision
