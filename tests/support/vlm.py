"""A VLM's recipe and model from a few overrides, and what the stock processor makes of the same conversation."""

import itertools
import random

import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

import train_vlm
from data import VLMRecipe
from data.recipes.base import make_batch
from data.recipes.vlm.settings import VLMSource
from data.sample import Sample
from training.config import build_config


def config_for(model, *overrides):
    return build_config(train_vlm.Config, {"model": model if isinstance(model, dict) else {"name": model}}, overrides)


def recipe_for(model, *overrides):
    config = config_for(model, *overrides)
    return train_vlm.build_recipe(config), config


def example_of(recipe, row, folder, train=False, seed=0, **source):
    return examples_of(recipe, row, folder, train, seed, **source)[0]


def batch_of(recipe, rows, folder):
    return make_batch(recipe, [example_of(recipe, row, folder) for row in rows])


def target_of(recipe, example):
    return recipe.processor.tokenizer.decode([label for label in example["labels"] if label >= 0])


def text_of(recipe, example):
    return recipe.processor.tokenizer.decode(example["input_ids"])


def chat(*turns):
    """Alternating user and assistant turns as typed parts. A part that ends in .jpg or .mp4 is a medium."""

    def part(value):
        kind = {"jpg": "image", "mp4": "video"}.get(value[-3:], "text")
        return {"type": kind, kind: value}

    roles = ("user", "assistant")
    messages = [
        {"role": roles[i % 2], "content": [part(v) for v in ([turn] if isinstance(turn, str) else turn)]}
        for i, turn in enumerate(turns)
    ]
    return {"messages": [{"role": "system", "content": [part("Be brief.")]}, *messages]}


def stock_inputs(recipe, rows, folder):
    """Padded rows from the stock processor. It reads the pictures itself, and gets our frames with their times."""
    processor, images, clips = recipe.processor, [], []
    for row in rows:
        images.append(
            [Image.open(folder / p["image"]) for message in row["messages"] for p in message["content"] if "image" in p]
        )
        clips += [item for item in example_of(recipe, row, folder)["shown"] if item["kind"] == "video"]
    options = {"images": images} if any(images) else {}
    if clips:
        metadata = [
            VideoMetadata(40, fps=10, duration=4.0, frames_indices=[round(time * 10) for time in clip["times"]])
            for clip in clips
        ]
        options |= {"videos": [clip["frames"] for clip in clips], "video_metadata": metadata, "do_sample_frames": False}
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    inputs = processor(text=texts, padding=True, padding_side="right", return_tensors="pt", **options)
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


def examples_of(recipe, row, folder, train=False, seed=0, **source):
    sample = Sample("key", row, "the test", str(folder), source="test", config=VLMSource("", **source))
    return [e | {"key": "key", "source": "test"} for e in recipe.examples(sample, random.Random(seed), train)]


def reading(recipe, reads, **options):
    """The same recipe, for another objective."""
    return VLMRecipe(recipe.config, recipe.processor, reads, **options)


def separate_rows(example):
    """A tree as the (ids, labels) rows that it stands for."""
    ids, labels, branches = example["input_ids"], example["labels"], example["branches"]
    prefix = len(ids) - sum(branches)
    ends = list(itertools.accumulate(branches, initial=prefix))
    rows = [(ids[:prefix] + ids[a:b], labels[:prefix] + labels[a:b]) for a, b in itertools.pairwise(ends)]
    return rows or [(ids, labels)]


def stock_ids(recipe, messages, folder, **options):
    """The stock processor's ids for messages whose pictures are parts of type `image`, with their file's name."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [Image.open(folder / part["image"]) for part in parts if part["type"] == "image"]
    text = recipe.processor.apply_chat_template(messages, **options)
    return list(recipe.processor(text=[text], images=images or None)["input_ids"][0])
