"""The self-contained HTML page of tools.check. Everything that comes from a dataset is escaped."""

import base64
import io
import itertools
import re
from html import escape
from typing import Any

import torch
from PIL import Image, ImageDraw

from data.recipes.base import Skip
from data.recipes.vlm.box_text import LabelledBox
from data.recipes.vlm.preview import Token

MOST_ON_PAGE = 48
_MOST_SKIPS = 200
_PICTURE_SIDE = 384
_BOX_COLOURS = ("#ff2bd6", "#00e5ff", "#ffd400", "#3dff57", "#ff7a1a")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1d232a }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px; margin: 0 }
article { display: flex; flex-wrap: wrap; gap: .6em 1.2em; border-top: 1px solid #d5dae0; padding: 1em 0 }
article h3 { flex: 100%; margin: 0; font-size: 14px; overflow-wrap: anywhere }
.text { flex: 1 1 420px; min-width: 0 }
h3 span, h4, figcaption, .run { color: #66707b; font-weight: normal; font-size: 12px } h4 { margin: .7em 0 0 }
figure { margin: 0 } .frames { display: flex; flex-wrap: wrap; gap: 4px }
img { display: block; height: 150px; max-width: 320px; object-fit: contain } .video img { height: 96px }
.boxed img { height: auto; max-width: 384px } .boxed figcaption { max-width: 384px; overflow-wrap: anywhere }
mark { background: #ffe58a } .summary { background: #f3f5f7; padding: 1em; margin-bottom: 1em }
.token { border-right: 1px solid #8f9aa6; padding: 0 1px }
.kept-plain { text-decoration: underline wavy #d1242f; color: #d1242f }
#boundaries:checked ~ article .joined, #boundaries:not(:checked) ~ article .tokens { display: none }
"""


def describe_medium(item: dict[str, Any], with_frames: bool) -> dict[str, Any]:
    """What the page and `--json` need of a medium in a recipe's preview."""
    boxes = item.get("boxes") or []
    return {
        "kind": item["kind"],
        "width": item["size"][0],
        "height": item["size"][1],
        "times": item.get("times") or [],
        "seen_as": (item["frames"].shape[3], item["frames"].shape[2]),
        "frames": [small_jpeg(frame, boxes) for frame in item["frames"]] if with_frames else [],
        "labels": [label for label, _ in boxes],
    }


def small_jpeg(frame: torch.Tensor, boxes: list[LabelledBox]) -> bytes:
    """`frame` is (3, H, W) uint8, and `boxes` are in its pixels."""
    image = Image.fromarray(frame.permute(1, 2, 0).numpy())
    if boxes:
        image = _with_boxes(image, boxes)
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def _with_boxes(image: Image.Image, boxes: list[LabelledBox]) -> Image.Image:
    """Each box gets its number. Its label goes in the caption, where the browser has fonts for every script."""
    scale = _PICTURE_SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    pen = ImageDraw.Draw(image)
    for number, ((_, corners), colour) in enumerate(zip(boxes, itertools.cycle(_BOX_COLOURS)), 1):
        xs = sorted(min(max(x * scale, 0), image.width - 1) for x in corners[0::2])
        ys = sorted(min(max(y * scale, 0), image.height - 1) for y in corners[1::2])
        if len(corners) == 2:
            pen.circle((xs[0], ys[0]), 4, colour, outline="black")
        else:
            pen.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=2)
        pen.text((xs[0] + 5, ys[0] + 3), str(number), colour, stroke_width=1, stroke_fill="black")
    return image


def render_page(title: str, summary: list[str], samples: list[dict[str, Any]], skips: list[Skip]) -> str:
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>',
        f'<h1>{escape(title)}</h1><pre class="summary">{escape(chr(10).join(summary))}</pre>',
    ]
    if skips:
        bad = "".join(f"<li>{escape(str(skip))}</li>" for skip in skips[:_MOST_SKIPS])
        parts.append(f"<details><summary>Bad rows: {len(skips)}</summary><ul>{bad}</ul></details>")
    if any(sample["pieces"] for sample in samples):
        parts.append("<p>The loss sees the <mark>highlighted</mark> tokens.</p>")
    if any(token.kept_plain for sample in samples for token in _all_tokens(sample)):
        parts.append(
            '<p><span class="kept-plain">Underlined text</span> is spelled like a token that marks turns or media, '
            "and was kept as plain text.</p>"
        )
    if any(sample["prefix"] for sample in samples):
        parts.append('<input type="checkbox" id="boundaries" checked> <label for="boundaries">Token boundaries</label>')
    return "\n".join([*parts, *map(_sample, samples), "</html>"])


def _sample(sample: dict[str, Any]) -> str:
    size = [] if sample["tokens"] is None else [f"{sample['tokens']} tokens"]
    facts = ", ".join([sample["source"], *size, *sample["notes"]])
    if sample["prefix"]:
        text = _both_views(sample["prefix"])
        text += "".join(f"<h4>{escape(title)}</h4>{_both_views(tokens)}" for title, tokens in sample["branches"])
    else:
        text = f"<pre>{''.join(_marked(_text(piece), trained) for piece, trained in sample['pieces'])}</pre>"
    return (
        f"<article><h3>{escape(sample['key'])} <span>{escape(facts)}</span></h3>"
        f'{"".join(map(_medium, sample["media"]))}<div class="text">{text}</div></article>'
    )


def _all_tokens(sample: dict[str, Any]) -> list[Token]:
    return [*(sample["prefix"] or []), *(token for _, tokens in sample["branches"] for token in tokens)]


def _both_views(tokens: list[Token]) -> str:
    """As running text and token by token. The page's checkbox shows one of the two."""
    joined, separate = [], []
    for (trained, kept_plain), group in itertools.groupby(tokens, lambda token: (token.trained, token.kept_plain)):
        texts = [token.text for token in group]
        joined.append(_marked(_text("".join(texts)), trained, kept_plain))
        separate.append(_marked(_bounded(texts), trained, kept_plain))
    return f'<pre class="joined">{"".join(joined)}</pre><pre class="tokens">{"".join(separate)}</pre>'


def _marked(html: str, trained: bool, kept_plain: bool = False) -> str:
    if kept_plain:
        html = f'<span class="kept-plain">{html}</span>'
    return f"<mark>{html}</mark>" if trained else html


def _bounded(texts: list[str]) -> str:
    """A run of one media token is shown once, with its length."""
    spans = []
    for text, run in itertools.groupby(texts):
        span, count = f'<span class="token">{escape(text)}</span>', len(list(run))
        is_media_run = count > 2 and re.fullmatch(r"<\S+>", text)
        spans.append(f'{span}<span class="run"> x {count} </span>' if is_media_run else span * count)
    return "".join(spans)


def _text(text: str) -> str:
    """A run of one media token is shown once, with its length."""
    return re.sub(
        r"(&lt;[^\s&]+&gt;)\1{2,}",
        lambda run: f'{run[1]}<span class="run"> x {len(run[0]) // len(run[1])} </span>',
        escape(text),
    )


def _medium(item: dict[str, Any]) -> str:
    times = [f"<figcaption>{time:.2f} s</figcaption>" for time in item["times"]] or [""] * len(item["frames"])
    frames = "".join(
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(frame).decode()}">{time}</figure>'
        for frame, time in zip(item["frames"], times, strict=False)
    )
    caption = f"{item['width']} x {item['height']}"
    if item["seen_as"] != (item["width"], item["height"]):
        caption += f", resized to {item['seen_as'][0]} x {item['seen_as'][1]}"
    caption += "".join(f"; {number}: {escape(label or 'no label')}" for number, label in enumerate(item["labels"], 1))
    kind = escape(item["kind"]) + (" boxed" if item["labels"] else "")
    return f'<figure class="{kind}"><div class="frames">{frames}</div><figcaption>{caption}</figcaption></figure>'
