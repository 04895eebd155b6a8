"""The self-contained HTML page of tools.check. Everything that comes from a dataset is escaped."""

import base64
import io
import re
from html import escape
from typing import Any

import torch
from PIL import Image

from data.recipes.base import Skip

MOST_ON_PAGE = 48
_MOST_SKIPS = 200
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1d232a }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px; margin: 0 }
article { display: flex; flex-wrap: wrap; gap: .6em 1.2em; border-top: 1px solid #d5dae0; padding: 1em 0 }
article h3 { flex: 100%; margin: 0; font-size: 14px; overflow-wrap: anywhere }
article pre { flex: 1 1 420px }
h3 span, figcaption, .run { color: #66707b; font-weight: normal; font-size: 12px }
figure { margin: 0 } .frames { display: flex; flex-wrap: wrap; gap: 4px }
img { display: block; height: 150px; max-width: 320px; object-fit: contain } .video img { height: 96px }
mark { background: #ffe58a } .summary { background: #f3f5f7; padding: 1em; margin-bottom: 1em }
"""


def small_jpeg(frame: torch.Tensor) -> bytes:
    image = Image.fromarray(frame.permute(1, 2, 0).numpy())
    image.thumbnail((384, 384))
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def render_page(title: str, summary: list[str], samples: list[dict[str, Any]], skips: list[Skip]) -> str:
    bad = "".join(f"<li>{escape(str(skip))}</li>" for skip in skips[:_MOST_SKIPS])
    return "\n".join([
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>',
        f'<h1>{escape(title)}</h1><pre class="summary">{escape(chr(10).join(summary))}</pre>',
        f"<details><summary>Bad rows: {len(skips)}</summary><ul>{bad}</ul></details>" if skips else "",
        "<p>The loss sees the <mark>highlighted</mark> tokens.</p>" * any(sample["pieces"] for sample in samples),
        *map(_sample, samples),
        "</html>",
    ])  # fmt: skip


def _sample(sample: dict[str, Any]) -> str:
    text = "".join(f"<mark>{_text(piece)}</mark>" if trained else _text(piece) for piece, trained in sample["pieces"])
    facts = ", ".join([sample["source"], f"{sample['tokens']} tokens", *sample["notes"]])
    return (
        f"<article><h3>{escape(sample['key'])} <span>{escape(facts)}</span></h3>"
        f"{''.join(map(_medium, sample['media']))}<pre>{text}</pre></article>"
    )


def _text(text: str) -> str:
    """A run of one media token is shown once, with its length."""
    return re.sub(
        r"(&lt;[^\s&]+&gt;)\1{2,}",
        lambda run: f'{run[1]}<span class="run"> x {len(run[0]) // len(run[1])} </span>',
        escape(text),
    )


def _medium(item: dict[str, Any]) -> str:
    labels = [f"<figcaption>{time:.2f} s</figcaption>" for time in item["times"]] or [""] * len(item["frames"])
    frames = "".join(
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(frame).decode()}">{label}</figure>'
        for frame, label in zip(item["frames"], labels, strict=False)
    )
    sizes = f"{item['width']} x {item['height']}"
    if tuple(item["seen_as"]) != (item["width"], item["height"]):
        sizes += f", resized to {item['seen_as'][0]} x {item['seen_as'][1]}"
    return f'<figure class="{item["kind"]}"><div class="frames">{frames}</div><figcaption>{sizes}</figcaption></figure>'
