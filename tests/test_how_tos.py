"""Each how-to runs as it is written, with a tiny model, on files made from the page's own example."""

import json
import shlex

import pytest

from tests.support import files, jobs, manual

PICTURES = 24
SHORT = ["train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=2", "train.precision=fp32"]


def pictures_in(folder, first_name="0.jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    names = [first_name, *(f"{number}.jpg" for number in range(1, PICTURES))]
    for number, name in enumerate(names):
        (folder / name).write_bytes(files.jpeg(number))
    return names


def example_row(page):
    return json.loads(manual.blocks(f"docs/how-to/{page}.md", "json")[0])


def captions(folder):
    header, line = manual.blocks("docs/how-to/captions.md", "csv")[0].splitlines()
    first_name, caption = line.split(",")
    lines = [f"{name},{caption}" for name in pictures_in(folder / "photos", first_name)]
    (folder / "photos/captions.csv").write_text("\n".join([header, *lines]))


def questions(folder):
    rows = [example_row("questions") | {"image_name": name} for name in pictures_in(folder / "vqa/images")]
    (folder / "vqa/train.json").write_text(json.dumps(rows[4:]))
    (folder / "vqa/test.json").write_text(json.dumps(rows[:4]))


def boxes(folder):
    corners = "<xmin>4</xmin><ymin>5</ymin><xmax>30</xmax><ymax>20</ymax>"
    (folder / "labelled/annotations").mkdir(parents=True)
    for name in pictures_in(folder / "labelled/images"):
        (folder / "labelled/annotations" / name).with_suffix(".xml").write_text(
            f"<annotation><filename>{name}</filename><size><width>48</width><height>32</height></size>"
            f"<object><name>raccoon</name><bndbox>{corners}</bndbox></object></annotation>"
        )


def tools_and_reasoning(folder):
    rows = [example_row("tools-and-reasoning") | {"images": [name]} for name in pictures_in(folder / "agent")]
    files.write_jsonl(folder / "agent/train.jsonl", rows)


def video(folder):
    rows = [example_row("video") | {"video": f"{number}.mp4"} for number in range(PICTURES)]
    files.write_jsonl(folder / "clips/train.jsonl", rows)
    for number, row in enumerate(rows):
        files.write_video(folder / "clips" / row["video"], frames=10 + number)


def preferences(folder):
    rows = [example_row("preferences") | {"image": name} for name in pictures_in(folder / "pairs")]
    files.write_jsonl(folder / "pairs/pairs.jsonl", rows)


def rewards(folder):
    rows = [example_row("rewards") | {"image": name} for name in pictures_in(folder / "counting")]
    files.write_jsonl(folder / "counting/train.jsonl", rows)


# The user's files, where the page's evaluation ends up, and a figure that it must hold.
PAGES = {
    "captions": (captions, "evaluation", "val/cider"),
    "questions": (questions, "scores/blind", "val/vqa_accuracy"),
    "boxes": (boxes, "scores", "val/box_f1"),
    "tools-and-reasoning": (tools_and_reasoning, "scores", "val/rouge_l"),
    "video": (video, "scores/shuffled", "val/cider"),
    "preferences": (preferences, "scores/blind", "val/preference_accuracy"),
    "rewards": (rewards, "scores", "val/reward"),
    "mlm": (captions, "scores", "val/word_accuracy_shuffled"),
}


def tiny_settings(page, parts):
    if page == "mlm":
        return [f"model.text={parts.bert}", f"model.vision={parts.vit}", "data.image_size=32", *SHORT]
    model = parts.qwen("qwen3_5" if page == "tools-and-reasoning" else "qwen3_vl")
    sizes = ["data.max_pixels=1024", "data.video_max_pixels=8192", "metrics.max_new_tokens=2"]
    return [f"model.name={model}", *sizes, *SHORT, *(["loss.max_new_tokens=3"] if page == "rewards" else [])]


@pytest.mark.parametrize("page", PAGES)
def test_a_how_to_goes_from_files_to_a_scored_model(page, parts, tmp_path, monkeypatch):
    write_files, output, figure = PAGES[page]
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    manual.save_named_blocks(f"docs/how-to/{page}.md", tmp_path)
    for line in manual.commands(f"docs/how-to/{page}.md"):
        name, *words = shlex.split(line)
        reads_config = any(word.endswith(".yaml") for word in words)
        manual.run(name, *words, *([*tiny_settings(page, parts), "data.num_workers=0"] if reads_config else []))
        if name == "predict":
            assert len((tmp_path / words[-1]).read_text().splitlines()) == (4 if page == "questions" else PICTURES)
    assert figure in json.loads((tmp_path / output / "metrics.json").read_text())
    (run,) = (tmp_path / "runs").iterdir()
    assert jobs.metrics(run)[-1]["step"] == 2 and (run / "check.html").exists()
