"""Generated answers as rows, their scores, and their sheet in `samples/`."""

import logging
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..pictures import MOST_SHOWN, draw_boxes, draw_sheet
from ..task import Batch, Record, shown
from .generation import Answer
from .scores import CORPUS_SCORES, score, split_reasoning
from .scores.boxes import find_regions

if TYPE_CHECKING:
    from .task import VLMTask

log = logging.getLogger("triptych")
Prediction = dict[str, Any]  # a line of predictions.jsonl
_TRUTH_COLOUR, _MODEL_COLOUR = "lime", "red"


def prediction_rows(batch: Batch, answers: list[str]) -> list[Prediction]:
    """`reasoning`, `choices` and `boxes` appear only where there are any."""
    host, rows = batch["host"], []
    for index, text in enumerate(answers):
        answer = text if isinstance(text, Answer) else Answer(text)  # a subclass may generate plain strings
        row = {
            "key": batch["keys"][index],
            "source": batch["sources"][index],
            "question": host["question"][index],
            "prediction": str(answer),
            "references": host["references"][index],
            "cut_off": answer.cut_off,
        }
        optional = {
            "reasoning": answer.reasoning,
            "choices": host["choices"][index],
            "boxes": boxes_in_pixels(str(answer), host["box_frames"][index]),
        }
        rows.append(row | {name: value for name, value in optional.items() if value})
    return rows


def boxes_in_pixels(text: str, frames: list[tuple[int, int, int, int]]) -> list[dict[str, Any]]:
    """An answer's boxes and points in the original picture's pixels.

    The text does not say which of several pictures a box is in, so it is then mapped into each, with its `image`.
    """
    boxes = []
    for region in find_regions(text):
        for image, (frame_width, frame_height, width, height) in enumerate(frames):
            scales = (width / frame_width, height / frame_height)
            values = [round(value * scales[axis % 2], 1) for axis, value in enumerate(region.corners)]
            box = {"label": region.label, "box" if len(values) == 4 else "point": values}
            boxes.append(box | {"image": image} if len(frames) > 1 else box)
    return boxes


def record_predictions(task: "VLMTask", batch: Batch) -> Record:
    host = batch["host"]
    rows = prediction_rows(batch, task.generate(batch))
    pictures = [
        _with_boxes(picture, row, frames)
        for picture, row, frames in zip(host["thumbnails"], rows, host["box_frames"], strict=True)
    ]
    names = [task.metrics.scores if own is None else own for own in host["scores"]]
    return {"predictions": rows, "pictures": pictures, "score_names": names}


def score_predictions(task: "VLMTask", records: list[Record]) -> dict[str, float]:
    """Each score over all samples that have it and over each source's, and the number of cut-off answers."""
    rows = shown(records, "predictions")
    if not rows:
        return {}
    groups: dict[tuple[str, str], list[Prediction]] = {}
    for row, names in zip(rows, shown(records, "score_names"), strict=True):
        for name in names if row["references"] else []:
            for prefix in ("", f"source/{row['source']}/"):
                groups.setdefault((prefix, name), []).append(row)
    figures = {prefix + name: _score_of(name, group) for (prefix, name), group in groups.items()}
    figures["cut_off"] = sum(row["cut_off"] for row in rows)
    warn_of_cut_answers(int(figures["cut_off"]), len(rows), task.metrics.max_new_tokens)
    return figures


def warn_of_cut_answers(cut: int, answers: int, limit: int) -> None:
    if cut:
        log.warning("%d of %d answers were cut off at metrics.max_new_tokens=%d", cut, answers, limit)


def draw_predictions(task: "VLMTask", records: list[Record], path: Path) -> None:
    lines = [
        [f"asked: {row['question']}", f"model: {row['prediction']}", *(f"truth: {t}" for t in row["references"][:1])]
        for row in shown(records, "predictions")[:MOST_SHOWN]
    ]
    if cells := list(zip(shown(records, "pictures"), lines, strict=False)):
        draw_sheet(cells, path)


def _score_of(name: str, rows: list[Prediction]) -> float:
    predictions = [row["prediction"] for row in rows]
    references = [[split_reasoning(text)[1] for text in row["references"]] for row in rows]
    if name in CORPUS_SCORES:
        return CORPUS_SCORES[name](predictions, references)
    choices = [row.get("choices") for row in rows]
    return statistics.fmean(score(name, *sample) for sample in zip(predictions, references, choices, strict=True))


def _with_boxes(picture: Any, row: Prediction, frames: list[tuple[int, int, int, int]]) -> Any:
    """With several pictures, the boxes may belong to another than the one shown, and are left out."""
    if picture is None or len(frames) != 1:
        return picture
    for texts, colour in ((row["references"][:1], _TRUTH_COLOUR), ([row["prediction"]], _MODEL_COLOUR)):
        boxes = [region.corners for text in texts for region in find_regions(text)]
        picture = draw_boxes(picture, boxes, frames[0][:2], colour) if boxes else picture
    return picture
