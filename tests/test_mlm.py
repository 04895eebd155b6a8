import json
import random
from collections import Counter

import pytest
import torch
import transformers as hf
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as TF

import train_mlm
from data import DataError, MLMData, MLMRecipe, Stream, text_corpus
from data.recipes.base import make_batch
from data.recipes.mlm import MLMSource
from data.sample import Sample
from models import load_mlm
from models.mlm.metrics import recall
from models.mlm.vision import rotate
from tests.support import files, jobs
from tests.support.pretrained import byte_tokenizer
from training.config import build_config
from training.run.checkpoints import find_checkpoint

TEXT = "red unbelievable, green extraordinary blue square don't circle " * 3


@pytest.fixture(params=["wordpiece", "bpe"])
def tokenizer(request, parts):
    return (
        hf.AutoTokenizer.from_pretrained(parts.bert)
        if request.param == "wordpiece"
        else byte_tokenizer(["[MASK]"], mask_token="[MASK]")
    )


def examples_of(recipe, text, seed=0, train=True):
    sample = Sample("key", {"caption": text, "image": files.jpeg(seed, (40, 24))}, "", config=MLMSource(""))
    return [
        example | {"key": f"{seed}", "source": ""} for example in recipe.examples(sample, random.Random(seed), train)
    ]


def build(parts, vision, *overrides):
    config = build_config(
        train_mlm.Config, {"model": {"text": parts.bert, "vision": vision}, "data": {"image_size": 32}}, overrides
    )
    recipe = train_mlm.build_recipe(config)
    batch = make_batch(
        recipe, [examples_of(recipe, text, seed)[0] for seed, text in enumerate((TEXT, "red", "blue top circle"))]
    )
    return train_mlm.build_model(config, recipe).eval(), batch


@pytest.mark.parametrize("masking", ["token", "word"])
def test_masking_matches_the_rate_and_80_10_10(tokenizer, masking):
    recipe, tally = (
        MLMRecipe(MLMData(masking=masking, mask_rate=0.2, max_length=400), tokenizer, images=False),
        Counter(),
    )
    for seed in range(1500):
        (example,) = recipe.examples(Sample("", {"caption": TEXT}, "", config=MLMSource("")), random.Random(seed), True)
        chosen = {}
        for clean, masked, label, word in zip(
            *(example[name] for name in ("clean_ids", "masked_ids", "labels", "word_ids")), strict=True
        ):
            special = clean in tokenizer.all_special_ids
            assert label in (-100, clean) and (label >= 0 or masked == clean) and not (special and label >= 0)
            tally["tokens"] += not special
            if label >= 0:
                tally["mask" if masked == tokenizer.mask_token_id else "kept" if masked == clean else "random"] += 1
            assert masking == "token" or chosen.setdefault(word, label >= 0) == (label >= 0)
    total = tally["mask"] + tally["kept"] + tally["random"]
    assert example["clean_ids"] == tokenizer(TEXT.strip()).input_ids and total / tally["tokens"] == pytest.approx(
        0.2, abs=0.01
    )
    assert [tally[name] / total for name in ("mask", "random", "kept")] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_short_long_and_tricky_texts(tokenizer):
    recipe = MLMRecipe(MLMData(mask_rate=0.01, max_length=20, image_size=16), tokenizer)
    assert all(examples_of(recipe, "red", seed)[0]["counts"]["targets"] == 1 for seed in range(20))
    assert tokenizer.mask_token_id not in examples_of(recipe, "red [MASK]")[0]["clean_ids"]
    (cut,) = examples_of(recipe, "red green unbelievable extraordinary blue")
    assert (cut["text"], cut["notes"]) == ("red green unbelievable", ["cut/text"]) and cut["clean_ids"] == tokenizer(
        cut["text"]
    ).input_ids


def test_casing_comes_from_the_tokenizer(parts):
    vocabulary = hf.AutoTokenizer.from_pretrained(parts.bert).get_vocab() | {"Red": 999}
    ids = [
        examples_of(MLMRecipe(MLMData(), hf.BertTokenizer(vocabulary, do_lower_case=lower), False), "Red")[0][
            "clean_ids"
        ][1]
        for lower in (True, False)
    ]
    assert ids == [vocabulary["red"], 999]


def test_captions_rotation_and_what_a_batch_carries(parts):
    tokenizer, captions = hf.AutoTokenizer.from_pretrained(parts.bert), ["red", "green blue", "top"]

    def texts(mode, train=True):
        return [
            [e["text"] for e in examples_of(MLMRecipe(MLMData(captions=mode), tokenizer, False), captions, seed, train)]
            for seed in range(12)
        ]

    assert texts("first") == texts("random", False) == [["red"]] * 12 and texts("all") == [captions] * 12
    assert {text for (text,) in texts("random")} == set(captions)
    recipe = MLMRecipe(MLMData(), tokenizer)
    batch = make_batch(recipe, [examples_of(recipe, captions[seed % 2], seed)[0] for seed in range(12)])
    assert (
        batch["images"].shape == (12, 3, 512, 512)
        and batch["images"].dtype == torch.uint8
        and 10 < batch["angles"].abs().max() <= 20
    )
    assert (
        batch["attention_mask"][:2].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
        and (batch["labels"][~batch["attention_mask"]] == -100).all()
    )
    assert {"texts", "clean_ids", "masked_ids", "keys"} <= batch.keys() and "angles" not in make_batch(
        recipe, examples_of(recipe, "red", train=False)
    )


def test_masks_are_fresh_each_epoch_and_fixed_in_validation(parts, tmp_path):
    source = MLMSource(str(files.write_arrow(tmp_path / "a.arrow", [("k", {"txt": TEXT.encode()})])))
    config = MLMData(train=[source], val=[source], lanes=1, num_workers=0)
    streams = [
        Stream(config, MLMRecipe(config, hf.AutoTokenizer.from_pretrained(parts.bert), False), seed=seed, batch_size=2)
        for seed in (0, 1)
    ]
    assert not torch.equal(*next(streams[0].batches())["labels"])
    assert torch.equal(*(next(stream.validation(1))["masked_ids"] for stream in streams))
    assert list(text_corpus(config)) == [TEXT.strip()]


def test_a_wrong_column_lists_the_columns(corpus, tmp_path):
    with pytest.raises(DataError, match="no 'words' field; the fields are image, caption, image_id"):
        jobs.train("mlm", tmp_path, {"path": corpus / "table.arrow", "text_field": "words"})


def test_rotation_on_the_device_equals_torchvision():
    images, angles = torch.rand(2, 3, 32, 32), torch.tensor([17.0, -8.0])
    expected = torch.stack(
        [
            TF.rotate(image, angle.item(), InterpolationMode.BILINEAR)
            for image, angle in zip(images, angles, strict=True)
        ]
    )
    torch.testing.assert_close(rotate(images, angles), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("vision", [None, "resnet", "vit", "dinov2"])
def test_step_0_is_stock_bert_and_stays_bidirectional(parts, vision):
    task, batch = build(parts, vision and getattr(parts, vision))
    stock = hf.BertForMaskedLM.from_pretrained(parts.bert)(
        batch["masked_ids"], batch["attention_mask"].long(), labels=batch["labels"]
    )
    assert task(batch)["mlm"].sum.item() / sum(batch["counts"]["targets"]) == pytest.approx(stock.loss.item(), abs=1e-5)
    logits = task.model(batch["masked_ids"], batch["attention_mask"], batch.get("images"))
    torch.testing.assert_close(
        logits[batch["attention_mask"]], stock.logits[batch["attention_mask"]], atol=1e-5, rtol=0
    )
    changed = batch["masked_ids"].index_fill(1, torch.tensor([9]), 7)
    assert (task.model(changed, batch["attention_mask"], batch.get("images"))[0, 1] - logits[0, 1]).abs().max() > 1e-3


def test_word_in_image_ranks_a_word_against_its_absent_neighbours(parts):
    task, batch = build(parts, parts.vit, "loss.word_in_image_weight=1", "loss.word_neighbours=5")
    table, ids = (
        torch.nn.functional.normalize(task.model.bert.get_input_embeddings().weight),
        batch["clean_ids"][2].tolist(),
    )
    scores = (
        table @ task.heads.word(task.model.vision(task.model.vision.prepare(batch["images"], batch["angles"]))[2]).T
    ).logsumexp(1)
    rivals = [
        [other for other in (table @ table[word]).argsort(descending=True).tolist() if other not in ids][:5]
        for word in ids[1:4]
    ]
    expected = sum(-scores[[word, *others]].log_softmax(0)[0] for word, others in zip(ids[1:4], rivals, strict=True))
    assert task(batch)["word_in_image"].per_sample[2].item() == pytest.approx(expected.item(), abs=1e-4)


def test_recall_counts_any_caption_of_a_picture():
    pictures, texts = torch.eye(3)[[0, 0, 1, 2]], torch.tensor([[1, 0, 0], [0, 0.9, 0], [0, 0.8, 0], [0, 0, 1]])
    figures = recall(torch.stack([pictures, texts]), ["a", "a", "b", "c"])
    assert [figures[f"{way}_recall@1"] for way in ("image_to_text", "text_to_image")] == pytest.approx([2 / 3, 3 / 4])


@pytest.mark.parametrize("vision", [None, "resnet", "vit"])
def test_exports_load_whole_and_as_stock_parts(corpus, parts, tmp_path, vision):
    name = vision and getattr(parts, vision)
    words = ["model.activation_checkpointing=true", f"data.val=[{corpus}/val.tar]"] + [
        "loss.contrastive_weight=1"
    ] * bool(vision)
    config = [
        "configs/mlm/text_only.yaml",
        f"output_dir={tmp_path}",
        f"data.train=[{corpus}/table.arrow]",
        *jobs.SMALL,
        "data.image_size=32",
        "data.num_workers=0",
    ]
    jobs.run(
        "train_mlm", *config, f"model.text={parts.bert}", f"model.vision={name or 'null'}", "optimizer.lr=1e-2", *words
    )
    assert ({"val/word_accuracy_shuffled", "val/image_to_text_recall@5"} <= jobs.metrics(tmp_path)[-1].keys()) == bool(
        vision
    )
    task, batch = build(parts, name, *words)
    find_checkpoint(tmp_path).load_weights(task)
    inputs = batch["masked_ids"], batch["attention_mask"], batch.get("images")
    torch.testing.assert_close(load_mlm(tmp_path / "export")[0](*inputs), task.model(*inputs))
    if vision:
        backbone = hf.AutoModel.from_pretrained(tmp_path / "export/vision_backbone").state_dict()
        assert all(
            torch.equal(tensor, backbone[key]) for key, tensor in task.model.vision.backbone.state_dict().items()
        )
        assert not torch.allclose(task.model(*inputs), task.model(*inputs[:2], inputs[2].flip(0)), atol=1e-4)
    else:
        stock = hf.AutoModelForMaskedLM.from_pretrained(tmp_path / "export")
        torch.testing.assert_close(stock(inputs[0][:1]).logits, task.model(inputs[0][:1]))


def test_the_shuffled_control_is_the_same_at_any_batch_size_and_differs_from_the_true_pictures(corpus, tmp_path):
    """Neighbouring rows share a picture here, as the questions of a VQA set do."""
    rows = [(f"v{i}", {"jpg": files.jpeg(i // 3), "txt": " ".join(files.WORDS[i:]).encode()}) for i in range(9)]
    words = [f"data.val=[{files.write_tar(tmp_path / 'val.tar', rows)}]", "optimizer.lr=1e-2", "eval.batch_size=1"]
    last = jobs.train("mlm", tmp_path / "run", corpus / "shards", *words)[-1]
    assert last["val/perplexity_shuffled"] != pytest.approx(last["val/perplexity"], rel=1e-5)
    jobs.run("tools.evaluate", tmp_path / "run", "eval.batch_size=9", "--output", tmp_path)
    together = json.loads((tmp_path / "metrics.json").read_text())
    assert together["val/perplexity_shuffled"] == pytest.approx(last["val/perplexity_shuffled"], rel=1e-5)
