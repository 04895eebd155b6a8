"""A caption or conversation row to tokens, targets and pixels; and examples to one flat row."""

import contextlib
import itertools
import random
from typing import Any

import numpy as np
import torch

from ...errors import BadSample
from ...media.images import decode_pixels, resize
from ...media.locate import locate
from ...media.video import FrameSampling, read_video
from ...sample import Sample
from ..base import Batch, Example, Recipe
from ..masking import IGNORED
from .augment import augment
from .chat import Chat
from .dialects import Conversation, Media, Turn, media_of, read_conversation
from .pixels import pixels_for
from .settings import VLMData


class VLMRecipe(Recipe):
    """A batch has `media` (uint8 pixel inputs) and, under `host`, the flat `input_ids` and `labels` with each sample's
    `lengths`. Validation adds `prompt_length` and `references`. `rows` holds each sample's own fields, for
    new loss terms.
    """

    def __init__(self, config: VLMData, processor: Any) -> None:
        self.config, self.processor, self.token_budget = config, processor, config.pack_tokens
        self.chat, self.pixels = Chat(processor), pixels_for(processor, config)
        self.max_length = min(config.max_length, config.pack_tokens or config.max_length)

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        config, conversation = self.config.for_source(sample.config), read_conversation(sample)
        turns = self._write_turns(conversation, config, rng if train else None)
        shown = [self._load(item, sample, config, rng, train) for item in media_of(turns)]
        system = config.system if conversation.system is None else conversation.system
        example = self._encode(system, turns, config)
        row = {
            name: value
            for name, value in sample.row.items()
            if isinstance(value, int | float) or (isinstance(value, str) and len(value) < 1000)
        }
        example |= {"row": row, "shown": shown[: example["media_count"]]}
        if not train:
            example |= {"references": conversation.captions or [example["answer"]], "again": (system, turns, config)}
        return [example]

    def collate(self, examples: list[Example]) -> Batch:
        validating = "references" in examples[0]
        if validating and self.config.val_control == "shuffle_media":
            self._pass_media_on(examples)
        media, host = self.pixels.collate([inputs for example in examples for inputs in example["inputs"]])
        flat = {
            name: torch.from_numpy(np.concatenate([example[name] for example in examples]))
            for name in ("input_ids", "labels")
        }
        batch: Batch = {"media": media, "rows": [example["row"] for example in examples]}
        batch["host"] = {"lengths": [len(example["labels"]) for example in examples], "media": host, **flat}
        if validating:
            batch["host"] |= {
                name: [example[name] for example in examples] for name in ("prompt_length", "references", "question")
            }
            batch["host"]["thumbnails"] = [_thumbnail(example["shown"]) for example in examples]
        return batch

    def length(self, sample: Sample) -> float:
        conversation, config = read_conversation(sample), self.config.for_source(sample.config)
        characters = sum(len(turn.text) for turn in conversation.turns) + max(
            map(len, conversation.captions), default=0
        )
        return characters / 4 + sum(
            256 if item.kind == "image" else 64 * config.frames for item in media_of(conversation.turns)
        )

    def preview(self, example: Example) -> dict[str, Any]:
        runs = itertools.groupby(
            zip(example["input_ids"], example["labels"], strict=True), lambda pair: pair[1] != IGNORED
        )
        pieces = [
            (self.chat.encoder.decode([token for token, _ in run], skip_special_tokens=False), trained)
            for trained, run in runs
        ]
        return {"pieces": pieces, "media": example["shown"]}

    def _write_turns(self, conversation: Conversation, config: VLMData, rng: random.Random | None) -> list[Turn]:
        """Fill in prompts and the caption, and apply the options that move turns. `rng` is None in validation."""
        turns = conversation.turns
        if conversation.captions:
            turns[1].parts = [self._caption(conversation.captions, config, rng)]
        for turn, after in itertools.pairwise(turns):
            if (
                turn.role == "user"
                and after.role == "assistant"
                and not turn.text.strip()
                and (conversation.captions or conversation.is_qa)
            ):
                turn.parts.append(rng.choice(config.prompts) if rng else config.prompts[0])
        opening = media_of(turns[:1])
        paired = [turn.role for turn in turns] == ["user", "assistant"] * (len(turns) // 2)
        if rng and config.shuffle_qa and paired and len(turns) > 2 and not media_of(turns[1:]):
            turns[0].parts = [turns[0].text]
            turns = [
                turn
                for pair in rng.sample(list(zip(turns[::2], turns[1::2], strict=True)), len(turns) // 2)
                for turn in pair
            ]
            turns[0].parts[:0] = opening
        if config.media_turn and opening and turns[0].text:
            turns[:1] = [Turn("user", [*opening]), Turn("user", [turns[0].text])]
        return turns

    def _caption(self, captions: list[str], config: VLMData, rng: random.Random | None) -> str:
        for caption in rng.sample(captions, len(captions)) if rng else captions:
            # A token is at least a byte and at most a word, which spares most captions the counting.
            if config.min_caption_tokens <= len(caption.split()) and len(caption.encode()) < config.max_caption_tokens:
                return caption
            if config.min_caption_tokens <= (count := self.chat.count(caption)) <= config.max_caption_tokens:
                return caption
        reason = "caption_too_short" if count < config.min_caption_tokens else "caption_too_long"
        raise BadSample(
            reason,
            f"{caption!r:.60} has {count} tokens; {config.min_caption_tokens} to {config.max_caption_tokens} are kept",
        )

    def _load(self, item: Media, sample: Sample, config: VLMData, rng: random.Random, train: bool) -> dict[str, Any]:
        """Decode into `item.loaded`, and describe it for previews."""
        times = None
        if item.kind == "image":
            pixels, size = decode_pixels(locate(item.value, sample), config.limits)
            frames = self.pixels.fit_image(pixels, config)[None]
        else:
            sampling = FrameSampling(
                config.frames,
                config.fps if config.frame_sampling == "fps" else None,
                config.skip_short_videos,
                item.start,
                item.end,
            )
            draws = rng if train and config.frame_sampling == "random" else None
            clip = read_video(
                item.value,
                sample,
                sampling,
                config.limits,
                draws,
                self.pixels.video_fit(config),
                config.frame_folder_fps,
            )
            size, times, frames = clip.size, clip.times, torch.from_numpy(clip.frames).permute(0, 3, 1, 2)
            if not train and config.val_control == "shuffle_frames":
                frames = frames[rng.sample(range(len(frames)), len(frames))]
        if train and config.augment:
            frames = augment(frames, config.augment, rng)
        item.loaded = frames[0] if item.kind == "image" else clip._replace(frames=frames)
        return {"kind": item.kind, "size": size, "times": times, "frames": frames}

    def _encode(self, system: str, turns: list[Turn], config: VLMData) -> Example:
        spelled = [
            Turn(turn.role, [piece for part in turn.parts for piece in self._spell(part, config)]) for turn in turns
        ]
        media = media_of(spelled)
        texts, inputs = self.pixels.encode(media, config)
        ids, answers = self.chat.encode(
            system, spelled, [(item.kind, text) for item, text in zip(media, texts, strict=True)]
        )
        too_long = len(ids) > self.max_length and answers[-1][1] > self.max_length
        if too_long and (config.too_long == "skip" or answers[0][0] >= self.max_length):
            raise BadSample(
                "too_long",
                f"it has {len(ids)} tokens, {answers[0][0]} before its first answer; the limit is {self.max_length}",
            )
        if too_long and len(answers) > 1:
            kept = max(1, sum(end <= self.max_length for _, end in answers))
            last = [index for index, turn in enumerate(turns) if turn.role == "assistant"][kept - 1]
            return self._encode(system, turns[: last + 1], config) | {"notes": ["cut/turns"]}
        ids = ids[: self.max_length]
        labels = [IGNORED] * len(ids)
        for start, end in answers:
            labels[start:end] = ids[start:end]
        return {
            "input_ids": ids,
            "labels": labels,
            "inputs": inputs,
            "notes": ["cut/text"] * too_long,
            "counts": {"tokens": len(ids), "targets": len(ids) - labels.count(IGNORED)},
            "prompt_length": answers[-1][0],
            "question": turns[-2].text,
            "answer": turns[-1].text,
            "media_count": len(media_of(turns)),
        }

    def _spell(self, part: str | Media, config: VLMData) -> list[str | Media]:
        """A video as this model takes it, with the sentence about its frames."""
        if isinstance(part, str) or part.kind == "image":
            return [part]
        clip = part.loaded
        pieces: list[str | Media] = (
            [part] if self.pixels.takes_video else [Media("image", loaded=frame) for frame in clip.frames]
        )
        if config.state_frame_times:
            pieces.append(
                f"The video shows {len(clip.times)} frames, "
                f"taken at {', '.join(f'{time:.1f}' for time in clip.times)} seconds. "
            )
        return pieces

    def _pass_media_on(self, examples: list[Example]) -> None:
        """Give each example the media of the one before it, kind by kind."""
        conversations = [example["again"][1] for example in examples]
        for kind in ("image", "video"):
            groups = [
                group for turns in conversations if (group := [item for item in media_of(turns) if item.kind == kind])
            ]
            loaded = [[item.loaded for item in group] for group in groups]
            for index, group in enumerate(groups):
                for item, other in zip(group, itertools.cycle(loaded[index - 1]), strict=False):
                    item.loaded = other
        for example in examples:
            with contextlib.suppress(BadSample):  # a neighbour's larger picture may not fit; then it keeps its own
                example |= self._encode(*example["again"])


def _thumbnail(shown: list[dict[str, Any]]) -> Any:
    """The first medium, small, with up to four frames side by side.

    NumPy, since each tensor would cost a file descriptor.
    """
    if not shown:
        return None
    frames = shown[0]["frames"]
    frames = frames[:: -(-len(frames) // 4)]
    scale = min(1, 192 / max(frames.shape[2:]))
    small = resize(frames, max(1, round(frames.shape[2] * scale)), max(1, round(frames.shape[3] * scale)))
    return torch.cat(list(small), dim=2).permute(1, 2, 0).numpy()
