import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from packaging.version import Version
from peft import PeftModel
from safetensors.torch import load_file

from models import ModelError, load_vlm
from models.vlm.head import cross_entropy
from tests.support import jobs
from tests.support.models import (
    ROWS,
    STILLS,
    assert_same_gradients,
    build,
    loss_of,
    model_settings,
    our_logits,
    stock_logits,
    stock_loss,
    stock_model,
)
from tests.support.pretrained import REAL_TEMPLATES
from tests.support.vlm import batch_of, chat, example_of, recipe_for, stock_inputs, target_of, text_of
from training.protocols import to_device
from training.run.checkpoints import find_checkpoint


@pytest.mark.parametrize("options", [(), ("model.flat_rows=false",), ("model.activation_checkpointing=true",)])
@pytest.mark.parametrize("family", [*REAL_TEMPLATES, "smolvlm", "siglip", "clip"])
def test_loss_and_gradients_equal_stock_transformers_on_padded_rows(parts, corpus, caplog, family, options):
    settings, rows = model_settings(parts, family), STILLS if family == "smolvlm" else ROWS
    recipe, task = build(settings, "loss.chunk_tokens=5", *options)
    stock = stock_model(settings)
    pads = family == "qwen4"
    assert task.flat == (not pads and "model.flat_rows=false" not in options)
    assert ("trains on padded rows" in caplog.text) == (pads and "model.flat_rows=false" not in options)

    batch, inputs = batch_of(recipe, rows, corpus), stock_inputs(recipe, rows, corpus)
    assert torch.equal(inputs["input_ids"][inputs["attention_mask"].bool()], batch["host"]["input_ids"])
    expected, terms = stock_loss(stock, recipe, rows, corpus), task.train()(batch)
    loss = loss_of(terms, batch)
    assert ("router" in terms) == ("moe" in family) and loss.item() == pytest.approx(expected.item(), abs=1e-5)
    (loss + expected).backward()
    assert_same_gradients(task.model, stock)


@pytest.mark.parametrize("family", [*REAL_TEMPLATES, "smolvlm", "siglip"])
def test_changing_one_sample_leaves_the_others_logits_unchanged(parts, corpus, family):
    recipe, task = build(model_settings(parts, family))
    batches = [
        batch_of(recipe, [ROWS[0], middle, ROWS[2]], corpus)
        for middle in (ROWS[1], chat(["picture.jpg", "Something else"], "green"))
    ]
    before, after = (our_logits(task, batch).split(batch["host"]["lengths"]) for batch in batches)
    for row in (0, 2):
        torch.testing.assert_close(before[row], after[row], atol=2e-6, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_qwen_fast_path_never_reads_from_the_device(parts, corpus, family):
    """The meta device has no values, so anything that would wait for a GPU raises."""
    recipe, task = build(parts.qwen(family))
    terms = task.to("meta")(to_device(batch_of(recipe, ROWS, corpus), torch.device("meta")))
    terms["text"].sum.backward()
    assert all(parameter.grad.is_meta for parameter in task.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 3e-3)])
def test_the_chunked_loss_equals_full_logits_and_sums_in_fp32(dtype, tolerance):
    head, hidden, labels = (
        torch.nn.Linear(16, 300, bias=False),
        torch.randn(900, 16, requires_grad=True),
        torch.randint(300, (900,)),
    )
    expected = F.cross_entropy(head(hidden), labels, reduction="sum")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        total, each = cross_entropy(hidden, labels, head, 128)
    assert (
        total.dtype == torch.float32 and total.item() == pytest.approx(expected.item(), rel=2e-4) == each.sum().item()
    )
    for ours, theirs in zip(
        *(torch.autograd.grad(0.1 * loss, (hidden, head.weight)) for loss in (total, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "siglip"])
def test_the_export_generates_with_stock_transformers_what_validation_did(parts, corpus, tmp_path, family):
    settings = model_settings(parts, family)
    model = [
        f"model.{key}={value}"
        for key, value in ({"name": None, **settings} if isinstance(settings, dict) else {"name": settings}).items()
    ]
    jobs.train(
        "vlm",
        tmp_path,
        corpus / "shards",
        *(word.replace("=None", "=null") for word in model),
        "train.steps=2",
        "data.max_pixels=1024",
        "data.frames=4",
    )
    stock, processor = (
        hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "export"),
        hf.AutoProcessor.from_pretrained(tmp_path / "export"),
    )
    recipe, task = build(settings, "data.max_pixels=1024", "metrics.max_new_tokens=4")
    find_checkpoint(tmp_path).load_weights(task)
    assert recipe.chat.stop_id in torch.tensor(stock.generation_config.eos_token_id)
    assert family == "smolvlm" or processor.video_processor.num_frames == 4

    with torch.no_grad():
        batch = batch_of(recipe, STILLS, corpus)
        ours = [row["prediction"] for row in task.eval().evaluate(batch, True)[1]["predictions"]]
        recipe.processor = processor  # from here on, only what the export holds
        torch.testing.assert_close(
            stock_logits(stock, recipe, STILLS, corpus), our_logits(task, batch), atol=1e-5, rtol=0
        )
    messages = copy.deepcopy(STILLS[0]["messages"][:-1])
    messages[1]["content"][0]["image"] = str(corpus / "picture.jpg")
    inputs = processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"enable_thinking": False} if family == "qwen3_5" else {}),
    )
    answer = stock.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer, skip_special_tokens=True).strip() == ours[0]


@pytest.mark.parametrize("kind", ["merged", "adapter"])
def test_a_lora_export_gives_the_trained_logits(parts, corpus, tmp_path, kind):
    base, lora = parts.qwen("qwen3_vl"), f"model.lora={{rank: 4, export: {kind}}}"
    jobs.train(
        "vlm",
        tmp_path,
        corpus / "shards",
        f"model.name={base}",
        lora,
        "optimizer.part_lr.vision=0",
        "optimizer.lr=1e-2",
    )
    recipe, task = build(base, lora)
    before = {name: tensor.clone() for name, tensor in task.state_dict().items()}
    find_checkpoint(tmp_path).load_weights(task)
    assert {
        task.part_of(name) for name, tensor in task.state_dict().items() if not torch.equal(tensor, before[name])
    } == {"lora", "connector"}
    assert (tmp_path / "export/adapter_model.safetensors").exists() == (kind == "adapter")
    expected = our_logits(task.eval(), batch_of(recipe, ROWS, corpus))
    opened = [load_vlm(tmp_path)[0]]
    if kind == "adapter":
        stock = hf.AutoModelForImageTextToText.from_pretrained(base)
        opened.append(PeftModel.from_pretrained(stock, tmp_path / "export").get_base_model())
    if kind == "merged" or Version(hf.__version__) >= Version("5.27"):  # 5.17 leaves out an adapter's whole modules
        opened.append(hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "export"))
    for model in opened:
        torch.testing.assert_close(stock_logits(model, recipe, ROWS, corpus), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("encoder", ["siglip", "clip"])
def test_an_assembled_model_starts_with_its_language_model_s_logits(parts, corpus, encoder):
    recipe, task = build(model_settings(parts, encoder))
    language, batch = hf.AutoModelForCausalLM.from_pretrained(parts.language), batch_of(recipe, ROWS[1:2], corpus)
    plain = [{"role": message["role"], "content": message["content"][0]["text"]} for message in ROWS[1]["messages"]]
    ids = hf.AutoTokenizer.from_pretrained(parts.language).apply_chat_template(plain, return_tensors="pt")["input_ids"]
    assert type(task.model) is hf.LlavaOnevisionForConditionalGeneration and torch.equal(
        ids[0], batch["host"]["input_ids"]
    )
    torch.testing.assert_close(
        our_logits(task, batch)[:, : language.config.vocab_size], language(ids).logits[0], atol=1e-6, rtol=0
    )
    assert (
        target_of(recipe, example_of(recipe, ROWS[1], corpus)) == "yes<|im_end|>no<|im_end|>"
    )  # although pad equals EOS


def test_a_language_model_without_a_template_gets_a_plain_one(parts, corpus):
    settings = {"vision_encoder": parts.siglip, "language_model": parts.bare_language}
    with pytest.raises(ValueError, match=r"model\.template"):
        recipe_for(settings)
    recipe = recipe_for(settings, "model.template={media_start: <Img>, media_end: </Img>}")[0]
    example = example_of(recipe, ROWS[0], corpus)
    assert (
        text_of(recipe, example).replace("<image>", "")
        == "Be brief. ###Human: <Img></Img>What is it? ###Assistant: a red circle <|im_end|>"
    )
    assert target_of(recipe, example) == " a red circle <|im_end|>"
    assert example["input_ids"] == stock_inputs(recipe, ROWS[:1], corpus)["input_ids"][0].tolist()


def test_clips_of_different_lengths_share_a_batch(parts, corpus):
    recipe, task = build(model_settings(parts, "siglip"), "data.frame_sampling=fps")
    rows = [{"video": "clip.mp4", "end": end, "caption": "red blue"} for end in (2, 4)]
    flat = our_logits(task, batch_of(recipe, rows, corpus))
    padded = build(model_settings(parts, "siglip"), "model.flat_rows=false")[1]
    torch.testing.assert_close(our_logits(padded, batch_of(recipe, rows, corpus)), flat, atol=1e-5, rtol=0)


def test_a_rate_of_zero_freezes_a_part_and_bf16_keeps_trained_weights_in_fp32(parts, corpus, tmp_path):
    base = parts.qwen("qwen3_vl")
    rows = jobs.train(
        "vlm",
        tmp_path,
        corpus / "shards",
        f"model.name={base}",
        "optimizer.part_lr={vision: 0, connector: 0.01}",
        "train.precision=bf16",
        "optimizer.schedule=constant",
    )
    assert (rows[-1]["lr/connector"], rows[-1]["lr/language"]) == (0.01, 0.001) and "lr/vision" not in rows[-1]
    before, after = load_file(f"{base}/model.safetensors"), load_file(tmp_path / "export/model.safetensors")
    for name, tensor in after.items():
        frozen = "visual" in name and "merger" not in name
        assert torch.equal(tensor, before[name]) == frozen, name  # from the base model itself, so not even rounded
        assert frozen or not torch.equal(tensor, tensor.bfloat16().float()), name


def test_a_wrong_model_name_is_one_clear_error(parts):
    for name, message in (
        ("./gone", "does not exist"),
        ("nobody/nothing", "cannot load"),
        (parts.language, "takes no images"),
        ("tiny://gpt", "families"),
    ):
        with pytest.raises(ModelError, match=message):
            recipe_for(name)


def test_host_values_stay_on_the_host_when_fsdp_moves_a_batch(parts, corpus):
    """On a GPU, FSDP2 passes a forward's arguments through this function."""
    from torch.distributed.utils import _recursive_to

    batch = to_device(batch_of(recipe_for(parts.qwen("qwen3_vl"))[0], ROWS, corpus), torch.device("cpu"))
    (moved,) = _recursive_to(batch, torch.device("meta"), False)
    assert moved["media"][0]["pixel_values"].is_meta and moved["host"]["input_ids"].is_cpu
