"""From stored bytes to a batch, on one core."""

import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torchvision import transforms
from transformers import AutoProcessor, DataCollatorForLanguageModeling
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from data import MLMData, MLMRecipe, Stream, VLMData, VLMRecipe
from data.recipes.mlm import MLMSource
from data.recipes.vlm.settings import VLMSource
from data.sources.writers import ArrowWriter, ShardWriter
from models import MLMConfig, load_text_tokenizer
from models.mlm.vision import PRESETS, normalise
from models.vlm.rows import normalised

from .inputs import PROMPT, Inputs, as_jpeg, messages_of
from .timing import DEVICE, interleave, one_thread, report, require
from .vlm_peers import Collator

_BATCH = 16
_HALF = torch.full((2, 3, 1, 1), 127.5)


def caption_shards(inputs: Inputs) -> None:
    """caption shards of 256 x 256 pictures"""
    pictures = [(as_jpeg(Image.open(io.BytesIO(data)).resize((256, 256))), text) for data, text in inputs.captioned]
    _against_webdataset(inputs, "square", pictures, 256)


def photographs(inputs: Inputs) -> None:
    """caption shards of photographs, resized to the area of 224 x 224"""
    _against_webdataset(inputs, "photos", inputs.photos, 224)


def collation(inputs: Inputs) -> None:
    """JPEG bytes and text to Qwen-VL's inputs"""
    stream = _caption_stream(inputs, "collation", inputs.captioned, 256)
    collate, count = Collator(AutoProcessor.from_pretrained(inputs.qwen)), len(inputs.captioned)

    def stock() -> Iterator[dict[str, torch.Tensor]]:
        for start in range(0, count, _BATCH):
            yield collate(
                [
                    {"image": io.BytesIO(data), "question": PROMPT, "answer": text}
                    for data, text in inputs.captioned[start : start + _BATCH]
                ]
            )

    for theirs, batch in zip(stock(), stream.one_pass(stream.train, _BATCH), strict=True):
        pixels = normalised(batch["media"][0]["pixel_values"], _HALF, 2)
        require(torch.equal(theirs["labels"][theirs["attention_mask"].bool()], batch["host"]["labels"]), "labels")
        require(torch.allclose(theirs["pixel_values"], pixels, atol=1e-6), "pixels")
    batches = stream.batches()

    def in_worker() -> Iterator[torch.Tensor]:
        return (batch["media"][0]["pixel_values"] for batch in itertools.islice(batches, count // _BATCH))

    sides = {
        "stock processor": stock,
        "ours, in the worker": in_worker,
        "ours, with the device's share": lambda: (
            normalised(pixels.to(DEVICE), _HALF.to(DEVICE), 2) for pixels in in_worker()
        ),
    }
    _time(sides, count, inputs.rounds)


def mlm(inputs: Inputs) -> None:
    """Arrow rows to masked text and rotated 512 px pictures"""
    import pyarrow as pa

    path, rows = inputs.folder / "mlm.arrow", inputs.photos[:128]
    with ArrowWriter(path, "train") as writer:
        for index, (data, text) in enumerate(rows):
            writer.write(str(index), data, [text])
    tokenizer = load_text_tokenizer(MLMConfig(text=None), lambda: (text for _, text in rows))
    config = MLMData(train=[MLMSource(str(path))], num_workers=0, masking="token")
    stream = Stream(config, MLMRecipe(config, tokenizer), seed=0, batch_size=_BATCH)
    table, mask = pa.ipc.open_file(pa.memory_map(str(path))).read_all(), DataCollatorForLanguageModeling(tokenizer)
    to_floats = transforms.Compose([transforms.ToTensor(), transforms.Normalize(*PRESETS["imagenet"])])
    statistics, batches = 255 * torch.tensor(PRESETS["imagenet"], device=DEVICE).view(2, 3, 1, 1), stream.batches()

    def usual(indices: list[int], angles: list[float]) -> dict[str, torch.Tensor]:
        pictures = [
            Image.open(io.BytesIO(table["image"][index].as_py()))
            .convert("RGB")
            .resize((512, 512), Image.Resampling.BILINEAR)
            for index in indices
        ]
        images = [
            to_floats(picture.rotate(angle, Image.Resampling.BILINEAR))
            for picture, angle in zip(pictures, angles, strict=True)
        ]
        return {
            **mask([tokenizer(table["caption"][index][0].as_py()) for index in indices]),
            "images": torch.stack(images),
        }

    def on_device(batch: dict[str, Any]) -> torch.Tensor:
        return normalise(batch["images"].to(DEVICE), batch["angles"].to(DEVICE), *statistics)

    first = next(batches)
    theirs = usual([int(key) for key in first["keys"]], first["angles"].tolist())
    require(
        torch.equal(torch.where(theirs["labels"] >= 0, theirs["labels"], theirs["input_ids"]), first["clean_ids"]),
        "tokens",
    )
    require((theirs["images"] - on_device(first).cpu()).abs().mean() < 0.02, "pixels")  # a grey level is 0.017
    steps = len(rows) // _BATCH or 1
    sides = {
        "PIL in the worker": lambda: (
            usual([(n * _BATCH + i) % len(rows) for i in range(_BATCH)], first["angles"].tolist()) for n in range(steps)
        ),
        "ours, in the worker": lambda: itertools.islice(batches, steps),
        "ours, with the device's share": lambda: map(on_device, itertools.islice(batches, steps)),
    }
    _time(sides, steps * _BATCH, inputs.rounds)


def _caption_stream(inputs: Inputs, name: str, pictures: list[tuple[bytes, str]], side: int) -> Stream:
    with ShardWriter(inputs.folder / name, 128) as shards:
        for index, (data, text) in enumerate(pictures):
            shards.write(f"{index:06d}", {"jpg": data, "txt": text.encode()})
    config = VLMData(
        train=[VLMSource(str(inputs.folder / name))], num_workers=0, prompts=[PROMPT], max_pixels=side * side
    )
    return Stream(config, VLMRecipe(config, AutoProcessor.from_pretrained(inputs.qwen)), seed=0, batch_size=_BATCH)


def _against_webdataset(inputs: Inputs, name: str, pictures: list[tuple[bytes, str]], side: int) -> None:
    stream, processor = _caption_stream(inputs, name, pictures, side), AutoProcessor.from_pretrained(inputs.qwen)
    to_floats = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])

    def tokens(messages: list[Any], image_tokens: int, **options: bool) -> list[int]:
        text = processor.apply_chat_template(messages, **options)
        return processor.tokenizer(text.replace("<|image_pad|>", "<|image_pad|>" * image_tokens)).input_ids

    def prepare(sample: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        image, messages = sample["jpg"], messages_of(PROMPT, sample["txt"])
        height, width = smart_resize(image.height, image.width, 32, 1024, side * side)
        ids = torch.tensor(tokens(messages, height * width // 1024))
        labels = ids.clone()
        labels[: len(tokens(messages[:-1], height * width // 1024, add_generation_prompt=True))] = labels[-1:] = -100
        return to_floats(image.resize((width, height), Image.Resampling.BICUBIC)), ids, labels

    def collate(samples: list[Any]) -> tuple[Any, ...]:
        images, ids, labels = zip(*samples, strict=True)
        return (
            images,
            pad_sequence(list(ids), batch_first=True),
            pad_sequence(list(labels), batch_first=True, padding_value=-1),
        )

    def usual() -> Iterator[Any]:
        shards = [str(path) for path in sorted((inputs.folder / name).glob("*.tar"))]
        return iter(
            webdataset.WebDataset(shards, shardshuffle=False).decode("pil").map(prepare).batched(_BATCH, collate)
        )

    (images, ids, labels), batch = next(usual()), next(stream.one_pass(stream.train, _BATCH))
    require(
        torch.equal(ids[labels != -1], batch["host"]["input_ids"])
        and torch.equal(labels[labels != -1], batch["host"]["labels"]),
        "tokens",
    )
    patches = processor.image_processor(
        list(images), do_resize=False, do_rescale=False, do_normalize=False, return_tensors="pt"
    )["pixel_values"]
    require(
        (patches - normalised(batch["media"][0]["pixel_values"], _HALF, 2)).abs().max() <= 2.01 / 127.5, "pixels"
    )  # a grey level a resize pass
    batches = stream.batches()
    sides = {"webdataset and PIL": usual, "ours": lambda: itertools.islice(batches, len(pictures) // _BATCH or 1)}
    bare = {
        "Pillow": lambda: (Image.open(io.BytesIO(data)).load() for data, _ in pictures),
        "simplejpeg": lambda: (simplejpeg.decode_jpeg(data) for data, _ in pictures),
    }
    seconds = _seconds(sides | bare, inputs.rounds)
    report({name: seconds[name] for name in sides}, len(pictures))
    for name in bare:
        rate, share = len(pictures) / seconds[name], seconds[name] / seconds["ours"]
        print(f"  {'bare decoding, ' + name:<31}{rate:9.1f} samples/s   ours is {share:.0%} of it")


def _time(sides: dict[str, Any], count: int, rounds: int) -> None:
    report(_seconds(sides, rounds), count)


def _seconds(sides: dict[str, Any], rounds: int) -> dict[str, float]:
    def drain(side: Callable[[], Iterator[Any]]) -> Callable[[], int]:
        return lambda: sum(1 for _ in side())

    with one_thread():
        return interleave({name: drain(side) for name, side in sides.items()}, rounds)
