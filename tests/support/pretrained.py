"""Tiny stand-ins for the Hub's models, of the same classes and with the same kinds of template."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
import trl

from models.vlm.tiny import tiny_model, tiny_processor
from tests.support.files import WORDS

REAL_TEMPLATES = {
    "qwen2_vl": "qwen2_5_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5_think",
    "qwen3_5_moe": "qwen3_5_think",
    "qwen4": "qwen3_8",
}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SPEAKERS = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_INSTRUCTIONS = (
    "{% for m in messages %}{{ '[INST]' if m.role == 'user' else '' }}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '[IMG]' }}{% endfor %}"
    "{{ {'user': '[/INST]', 'assistant': '</s>'}.get(m.role, '') }}{% endfor %}"
)


def real_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def qwen_folder(root, family):
    if family not in hf.CONFIG_MAPPING:
        pytest.skip(f"transformers {hf.__version__} has no {family}")
    folder = root / family
    if not folder.exists():
        torch.manual_seed(0)
        processor = tiny_processor(family)
        processor.chat_template = real_template(REAL_TEMPLATES[family])
        processor.save_pretrained(folder)
        tiny_model(family, processor).save_pretrained(folder)
    return str(folder)


def byte_tokenizer(specials, **named):
    model = json.loads(tiny_processor("qwen3_vl").tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = [token for token in sorted(model["vocab"], key=model["vocab"].get) if not token.startswith("<|")]
    vocab = {token: index for index, token in enumerate([*vocabulary, "<|endoftext|>", *specials])}
    return hf.Qwen2Tokenizer(
        vocab=vocab, merges=[tuple(pair) for pair in model["merges"]], extra_special_tokens=specials, **named
    )


def write_all(root):
    torch.manual_seed(0)

    def save(name, *things):
        for thing in things:
            thing.save_pretrained(root / name)
        return str(root / name)

    found = SimpleNamespace(qwen=lambda family: qwen_folder(root, family))
    tokenizer = byte_tokenizer(
        ["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>", pad_token="<|im_end|>"
    )  # pad is EOS, as in SmolLM2
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SIZES))
    found.bare_language = save("bare_language", llama, tokenizer)
    tokenizer.chat_template = real_template("qwen2_5")
    found.language = save("language", llama, tokenizer)
    tower = {**SIZES, "image_size": 32, "patch_size": 8}
    found.siglip = save(
        "siglip", hf.SiglipModel(hf.SiglipConfig(vision_config=tower, text_config=SIZES)), hf.SiglipImageProcessor()
    )
    found.clip = save(
        "clip", hf.CLIPModel(hf.CLIPConfig(vision_config=tower, text_config=SIZES)), hf.CLIPImageProcessor()
    )
    found.vit = save("vit", hf.ViTModel(hf.ViTConfig(**tower)), hf.ViTImageProcessor())
    found.dinov2 = save(
        "dinov2",
        hf.Dinov2Model(hf.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=28)),
        hf.BitImageProcessor(),
    )
    resnet = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4))
    found.resnet = save("resnet", resnet, hf.ConvNextImageProcessor())

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS,
        *"[]./'-,",
        *(p + c for c in "abcdefghijklmnopqrstuvwxyz" for p in ("", "##")),
    ]
    wordpiece = hf.BertTokenizer(vocab={token: index for index, token in enumerate(pieces)})
    found.bert = save(
        "bert", hf.BertForMaskedLM(hf.BertConfig(vocab_size=len(pieces), initializer_range=0.2, **SIZES)), wordpiece
    )

    tokenizer = byte_tokenizer(
        ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"], eos_token="<end_of_utterance>"
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_SPEAKERS)
    text = {"model_type": "llama", "vocab_size": len(tokenizer), **SIZES}
    config = hf.Idefics3Config(
        vision_config=tower,
        text_config=text,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    found.smolvlm = save("smolvlm", hf.Idefics3ForConditionalGeneration(config), processor)
    config = hf.SmolVLMConfig(
        vision_config=tower,
        text_config=text,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    found.smolvlm2 = save("smolvlm2", hf.SmolVLMForConditionalGeneration(config), processor)
    found.llava = save("llava", *llava(tokenizer, tower, text))
    found.mistral3 = save("mistral3", *mistral3())
    return found


def llava(tokenizer, tower, text):
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = hf.LlavaProcessor(
        images, tokenizer, 8, "default", chat_template=_SPEAKERS, num_additional_image_tokens=1
    )
    config = hf.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", **tower},
        text_config=dict(text),
        image_token_index=processor.image_token_id,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def mistral3():
    tokenizer = byte_tokenizer(["[INST]", "[/INST]", "</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], eos_token="</s>")
    images = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=8, spatial_merge_size=2, chat_template=_INSTRUCTIONS)
    config = hf.Mistral3Config(
        vision_config={"model_type": "pixtral", "image_size": 64, "patch_size": 8, "head_dim": 16, **SIZES},
        text_config={"model_type": "mistral", "vocab_size": len(tokenizer), "sliding_window": None, **SIZES}
        | {"num_key_value_heads": 1, "head_dim": 16},
        image_token_index=processor.image_token_id,
        spatial_merge_size=2,
    )
    return hf.Mistral3ForConditionalGeneration(config), processor
