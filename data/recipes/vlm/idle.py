"""Settings that cannot take effect. Each gets a warning, since the run would otherwise look as if it had."""

import contextlib
from collections.abc import Iterator

from ...errors import BadSample
from ...sample import Sample
from .boxes import has_written_boxes
from .chat import Chat
from .conversation import Conversation, media_of
from .dialects import read_conversation
from .families import StockFamily
from .settings import Reads, VLMData, VLMSource

_VIDEO_KEYS = (
    "frames", "frame_sampling", "fps", "frame_folder_fps", "video_max_pixels", "skip_short_videos", "state_frame_times",
)  # fmt: skip


def idle_in_config(config: VLMData, reads: Reads, chat: Chat, family: StockFamily) -> Iterator[str]:
    """Those that other settings, or the model, rule out."""
    sources = {f"data.train.{index}": source for index, source in enumerate(config.train)}
    sources |= {f"data.val.{index}": source for index, source in enumerate(config.val)}
    merged = {name: config.for_source(source) for name, source in sources.items()}
    reasons = {name: _reasons(settings, reads, family) for name, settings in merged.items()}
    for name, source in sources.items():
        if name.startswith("data.val"):
            reasons[name] |= dict.fromkeys(("augment", "shuffle_qa"), "validation is never randomised")
        for key, reason in reasons[name].items():
            if getattr(source, key, None):
                yield f"{name}.{key} has no effect: {reason}"

    defaults = VLMData()
    for key, reason in _reasons(config, reads, family).items():
        if getattr(config, key) != getattr(defaults, key) and all(key in found for found in reasons.values()):
            yield f"data.{key} has no effect: {reason}"
    if config.enable_thinking is not None and "enable_thinking" not in chat.template.source:
        yield "data.enable_thinking has no effect: the model's chat template has no such switch"
    if config.max_length != defaults.max_length and config.max_length > config.longest_example:
        yield f"data.max_length has no effect above data.pack_tokens: samples are cut at {config.longest_example}"
    if config.min_pixels and config.max_pixels and config.min_pixels > config.max_pixels:
        yield f"data.min_pixels has no effect above data.max_pixels: pictures get at most {config.max_pixels} pixels"
    if config.val_control and not config.val and not any(source.holdout for source in config.train):
        yield "data.val_control has no effect: there is no data.val and no holdout"


def _reasons(config: VLMData, reads: Reads, family: StockFamily) -> dict[str, str]:
    """The keys that do nothing under these settings, whether they are set or not."""
    reasons = {}
    if config.frame_sampling != "fps":
        reasons["fps"] = f"it needs frame_sampling=fps, and frame_sampling is {config.frame_sampling}"
    if size := family.fixed_frame_size():
        reasons["video_max_pixels"] = f"this model takes every frame at {size[1]} x {size[0]}"
    if config.independent_questions and config.shuffle_qa:
        reasons["shuffle_qa"] = "on rows whose questions are asked separately (independent_questions)"
    if reads == "pairs":
        keys = ("captions", "independent_questions", "shuffle_qa", "min_caption_tokens", "max_caption_tokens")
        reasons |= dict.fromkeys(keys, "preference tuning reads only chosen and rejected answers")
    return reasons


def idle_in_rows(samples: list[Sample]) -> Iterator[str]:
    """Those of a source's own settings that find nothing to act on in these samples of it."""
    conversations: list[Conversation] = []
    for sample in samples:
        with contextlib.suppress(BadSample):
            conversations.append(read_conversation(sample, needs_answer=False))
    if not conversations or not isinstance(source := samples[0].config, VLMSource):
        return
    kinds = {item.kind for row in conversations for item in media_of(row.turns)}
    needs = [
        (_VIDEO_KEYS, "a video", "video" in kinds),
        (("max_pixels",), "a picture", "image" in kinds),
        (("augment", "media_turn"), "a picture or video", bool(kinds)),
        (("captions", "min_caption_tokens", "max_caption_tokens"), "captions", any(r.captions for r in conversations)),
        (("prompts",), "captions or an empty question", any(row.captions or row.is_qa for row in conversations)),
        (("system",), "need of one: they bring their own", any(row.system is None for row in conversations)),
        (("shuffle_qa",), "several questions", any(len(row.turns) > 2 for row in conversations)),
        (("independent_questions",), "`QA` or `texts`", any(row.independent for row in conversations)),
        (("box_convention",), "`bbox_2d`, `point_2d` or box tokens", any(map(has_written_boxes, conversations))),
    ]
    for keys, what, present in needs:
        for key in keys:
            if getattr(source, key) and not present:
                yield (
                    f"{key} of source {samples[0].source} seems to have no effect: "
                    f"none of the {len(conversations)} rows that were tried has {what}"
                )
