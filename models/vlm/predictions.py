"""Validation's generated answers: what is kept of them, their scores, and their sheet in `samples/`."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..pictures import draw_sheet
from ..task import Batch, Record, shown
from .scores import CORPUS_SCORES, score

if TYPE_CHECKING:
    from .task import VLMTask


def record_predictions(task: "VLMTask", batch: Batch) -> Record:
    host = batch["host"]
    columns = batch["keys"], batch["sources"], host["question"], task.generate(batch), host["references"]
    names = ("key", "source", "question", "prediction", "references")
    rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    return {"predictions": rows, "pictures": host["thumbnails"]}


def score_predictions(task: "VLMTask", records: list[Record]) -> dict[str, float]:
    rows = shown(records, "predictions")
    predictions, references = [row["prediction"] for row in rows], [row["references"] for row in rows]
    figures = {}
    for name in task.metrics.scores if rows else []:
        if name in CORPUS_SCORES:
            figures[name] = CORPUS_SCORES[name](predictions, references)
        else:
            figures[name] = sum(score(name, *pair) for pair in zip(predictions, references, strict=True)) / len(rows)
    return figures


def draw_predictions(task: "VLMTask", records: list[Record], path: Path) -> None:
    lines = [
        [f"asked: {row['question']}", f"model: {row['prediction']}", f"truth: {row['references'][0]}"]
        for row in shown(records, "predictions")
    ]
    draw_sheet(list(zip(shown(records, "pictures"), lines, strict=False)), path)
