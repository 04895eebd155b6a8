"""Rows of every layout through `prepare`. What `check` shows of the output must be what it shows of the original."""

import base64
import csv
import json
import tarfile

import datasets
import pytest

from data import DataError, make_loader
from data.settings import DataConfig, SourceConfig
from data.sources import open_sources
from data.sources.shard_index import parse_offsets, read_index
from data.sources.writers import ShardWriter
from tests.support import files, jobs


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


ROWS = {
    "llava": {
        "image": "0.jpg",
        "conversations": [{"from": "human", "value": "Name?"}, {"from": "gpt", "value": "0.jpg"}],
    },
    "many": {"images": [f"{11 - i}.jpg" for i in range(12)], "messages": turns("<image>" * 12 + "Order?", "down")},
    "twice": {"images": ["1.jpg", "2.jpg", "./1.jpg"], "messages": turns("<image><image><image>Odd?", "second")},
    "parts": {
        "messages": turns(
            [{"type": "text", "text": "Is"}, {"type": "image_url", "image_url": {"url": "3.jpg"}}],
            "yes",
            [{"type": "image", "image": "2.jpg"}, {"type": "text", "text": "And?"}],
            "no",
        )
    },
    "flags": {"img_path": "4.jpg", "messages": [*turns("A?"), turns("", "x")[1] | {"loss": False}, *turns("B?", "y")]},
    "cauldron": {"images": ["5.jpg", "4.jpg"], "texts": [{"user": "Same?", "assistant": "no"}], "rating": 3},
    "flat": {"file_name": "6.jpg", "question": "How many?", "answer": 0},
    "choices": {"image": "6.jpg", "question": "Which?", "choices": ["cat", "dog"], "answer": "B"},
    "alpaca": {"images": ["7.jpg"], "instruction": "<image>Say", "input": "it", "output": "red\n\n  indented"},
    "preference": {"image": "8.jpg", "question": "Red?", "chosen": "Yes.", "rejected": "No."},
    "text": {"messages": turns("Hello?", "Hello.")},
    "part of a video": {"video": "clip.mp4", "start": 1, "end": 2, "QA": [{"q": "What?", "a": "a ramp"}]},
    "frame list": {"video": ["frames/2.jpg", "frames/10.jpg"], "fps": 4, "messages": turns("<video>What?", "two")},
    "frame folder": {"video": "frames", "messages": turns("<video>What?", "three")},
    "both": {"image": "9.jpg", "video": "clip.mp4", "messages": turns("<video><image>Same?", "hardly")},
    "path in a tag": {"messages": turns("Picture 1: <img>10.jpg</img>\nAnd <img>11.jpg</img>?", "both")},
    "turns in a cell": {"messages": json.dumps(turns([{"type": "image", "image": "3.jpg"}, "What?"], "3.jpg"))},
    "two pictures, one caption": {"images": ["1.jpg", "0.jpg"], "caption": "before and after"},
    "references": {"image": "0.jpg", "question": "Colour?", "answers": ["red", "pink", "pink"]},
    "boxes": {"image": "5.jpg", "messages": turns("Where?", "<bbox>"), "Objects": '{"BBox": [[1, 2, 30, 20]]}'},
    "inline": {"image": base64.b64encode(files.jpeg(0, (77, 33))).decode(), "question": "Held?", "answer": "yes"},
}


@pytest.fixture
def folder(tmp_path):
    """Each picture has its own width, which shows where it went."""
    for index in range(12):
        (tmp_path / f"{index}.jpg").write_bytes(files.jpeg(index, (32 + index, 32)))
    (tmp_path / "frames").mkdir()
    for index in (1, 2, 10):
        (tmp_path / f"frames/{index}.jpg").write_bytes(files.jpeg(index))
    files.write_video(tmp_path / "clip.mp4")
    return tmp_path


@pytest.fixture
def trained(tmp_path, capsys):
    def check(source):
        capsys.readouterr()
        _, *words = jobs.arguments("vlm", tmp_path / "run", [source], "data.max_length=4000")
        jobs.run(
            "tools.check",
            *words,
            f"data.val={json.dumps([source], default=str)}",
            "--split",
            "val",
            "--samples",
            99,
            "--json",
        )
        report = json.loads(capsys.readouterr().out)
        assert not report["skipped"]
        return sorted(((sample["text"], sample["target"], sample["media"]) for sample in report["samples"]), key=repr)

    return check


def prepare(source, output, *words):
    jobs.run("tools.prepare", source, output, *(words if {"--val", "--val-last"} & {*words} else (*words, "--val", 0)))
    return output


def samples_of(path, **settings):
    return list(open_sources([SourceConfig(str(path), **settings)], "train", DataConfig())[0])


def captions_in(path):
    return {json.loads(sample.fields["json"])["file"]: sample.captions() for sample in samples_of(path)}


def write_table(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def test_every_layout_trains_as_it_does_from_the_original_file(folder, trained):
    source = files.write_jsonl(folder / "rows.jsonl", [{"id": name, **row} for name, row in ROWS.items()])
    expected = trained(source)
    assert len(expected) == len(ROWS)
    assert trained(prepare(source, folder / "shards") / "train") == expected
    assert trained(prepare(folder / "shards", folder / "again") / "train") == expected
    assert trained(prepare(source, folder / "table", "--format", "arrow") / "table_train.arrow") == expected


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (["image", "question", "answer", "note"], []),
        (["Picture", "Question", "Answers", "Comment"], []),
        (["image", "question", "answer", "note"], ["--text-column", "answer"]),
        (["Bild", "Frage", "Antwort", "answer"], ["--question-column", "frage", "--answer-column", "3"]),
    ],
)
def test_questions_in_a_table_keep_their_answers(folder, trained, capsys, header, words):
    rows = [["0.jpg", "What, then?", "red", "checked"], ["0.jpg", "How many?", "0", ""]]
    prepare(write_table(folder / "rows.csv", [header, *rows], ";"), folder / "out", *words)
    printed = capsys.readouterr().out
    assert f"question = {header[1]}" in printed and f"answer = {header[2]}" in printed
    same = [{"image": image, "messages": turns(question, answer)} for image, question, answer, _ in rows]
    assert trained(folder / "out/train") == trained(files.write_jsonl(folder / "same.jsonl", same))


def test_an_answer_column_alone_is_an_answer_and_not_a_caption(folder, trained):
    source = write_table(folder / "rows.csv", [["image", "kind"], ["0.jpg", "red"]])
    ((_, target, media),) = trained(prepare(source, folder / "out", "--answer-column", "kind") / "train")
    assert target == "red<|im_end|>" and len(media) == 1


def test_an_ignored_field_is_left_out_at_any_depth_and_a_bad_answer_is_listed(folder):
    asked, answer = turns("Why?", "so")
    rows = [{"id": "a", "messages": [asked, answer | {"thinking": "hm"}]}, {"messages": [asked, answer], "label": 0}]
    prepare(files.write_jsonl(folder / "rows.jsonl", rows), folder / "out", "--ignore-column", "thinking")
    (sample,) = samples_of(folder / "out")
    assert json.loads(sample.fields["json"]) == {"id": "a", "messages": [asked, answer]}
    assert "line 2: label=0 marks its answer as bad" in (folder / "out/skipped.txt").read_text()


def test_classes_named_0_and_1_are_no_flags_and_one_picture_keeps_both(folder):
    source = write_table(folder / "rows.csv", [["image", "label"], ["0.jpg", 0], ["0.jpg", 1], ["1.jpg", 0]])
    assert sorted(sample.label() for sample in samples_of(prepare(source, folder / "out"))) == [0, 0, 1]


def test_a_row_that_would_mean_something_else_once_stored_is_listed_and_left_out(folder):
    rows = [{"messages": turns("Sum?", "1 + 1 is 2"), "result": "2"}, {"question": "Sum?", "result": "3"}]
    prepare(files.write_jsonl(folder / "rows.jsonl", rows), folder / "out", "--answer-column", "result")
    assert "line 1: once stored, it would have other references" in (folder / "out/skipped.txt").read_text()
    assert [json.loads(s.fields["json"]) for s in samples_of(folder / "out")] == [{"question": "Sum?", "answer": "3"}]


def test_vlmevalkit_s_table_with_held_and_shared_pictures(folder, trained):
    held = [base64.b64encode(files.jpeg(0, (300 + index, 2000))).decode() for index in range(2)]
    images = [held[0], "7", str(held), held[1]]
    rows = [
        [index, image, f"Q{index}?", "B", "", "cat", "dog"] for index, image in zip((5, 4, 6, 7), images, strict=True)
    ]
    source = write_table(
        folder / "bench.tsv", [["index", "image", "question", "answer", "hint", "A", "B"], *rows], "\t"
    )
    found = trained(prepare(source, folder / "out") / "train")
    widths = {text[text.index("Q") :][:2]: [item["width"] for item in media] for text, _, media in found}
    assert widths == {"Q5": [300], "Q4": [301], "Q6": [300, 301], "Q7": [301]}
    assert all("dog" in text and target.startswith("B") for text, target, _ in found)


def test_a_parquet_file_s_class_numbers_keep_their_names(folder, trained):
    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=["red card", "blue card"])}
    )
    columns = {"img": [{"bytes": files.jpeg(index), "path": None} for index in (0, 1)], "label": [0, 1]}
    table = datasets.Dataset.from_dict(columns, features)
    table.to_parquet(folder / "classes.parquet")
    shards = prepare(folder / "classes.parquet", folder / "classes") / "train"
    assert sorted((s.label(), *s.captions()) for s in samples_of(shards, text_field="label")) == [
        (0, "red card"),
        (1, "blue card"),
    ]
    table.rename_column("label", "answer").add_column("question", ["What?"] * 2).to_parquet(folder / "asked.parquet")
    found = trained(prepare(folder / "asked.parquet", folder / "asked") / "train")
    assert found == trained(folder / "asked.parquet") and found[0][1].startswith("blue card")


@pytest.mark.parametrize("other", ["comment", "Description", "reviewer note", "text"])
def test_a_note_beside_a_caption_is_left_out_and_named(folder, capsys, other):
    source = write_table(folder / "rows.csv", [["image", other, "caption"], ["0.jpg", "checked twice", "a card"]])
    assert captions_in(prepare(source, folder / "out")) == {"0.jpg": ["a card"]}
    printed = capsys.readouterr().out
    assert "text = caption" in printed and f"columns left out: {other}" in printed


@pytest.mark.parametrize(
    "rows",
    [
        [["image", "notes"], ["0.jpg", "checked twice"]],
        [["Bild", "Frage", "Anzahl"], ["0.jpg", "Wie viele?", "2"]],
        [["0.jpg", "How many?", "2"]],
    ],
)
def test_a_lone_note_or_question_is_never_taken_for_a_caption(folder, rows):
    with pytest.raises(DataError, match="cannot tell which column holds the captions"):
        prepare(write_table(folder / "rows.csv", rows), folder / "out")


def test_a_second_medium_is_refused_until_it_is_left_out_on_purpose(folder):
    source = write_table(folder / "rows.csv", [["image", "mask", "caption"], ["0.jpg", "1.jpg", "a card"]])
    with pytest.raises(DataError, match=r"(?s)mask.*--ignore-column"):
        prepare(source, folder / "out")
    assert captions_in(prepare(source, folder / "out", "--ignore-column", "mask")) == {"0.jpg": ["a card"]}


def test_a_caption_of_part_of_a_video_keeps_its_times(folder, trained):
    rows = [
        ["video", "start", "end", "caption"],
        ["clip.mp4", 0, 1, "the first second"],
        ["clip.mp4", 3, 4, "the last one"],
    ]
    same = files.write_jsonl(folder / "same.jsonl", [dict(zip(rows[0], row, strict=True)) for row in rows[1:]])
    assert trained(prepare(write_table(folder / "rows.csv", rows), folder / "out") / "train") == trained(same)


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_share_a_picture_stay_on_one_side(folder, seed):
    rows = [{"images": [f"{prefix}{index}.jpg"]} for index in range(12) for prefix in ("", "./")]
    rows += [{"images": [f"{index}.jpg", f"{index + 1}.jpg"]} for index in (0, 1, 4, 7, 10)]
    source = files.write_jsonl(folder / "rows.jsonl", [row | {"question": "What?", "answer": "that"} for row in rows])
    prepare(source, folder / "out", "--val", 0.5, "--seed", seed)
    train, val = (
        {
            value
            for sample in samples_of(folder / "out" / split)
            for name, value in sample.fields.items()
            if "jpg" in name
        }
        for split in ("train", "val")
    )
    assert train and val and not train & val and len(train | val) == 12


def test_boxes_of_any_row_follow_their_own_picture_and_spelled_out_ones_keep_its_size(folder, capsys):
    (folder / "wide.jpg").write_bytes(files.jpeg(0, (400, 200)))
    objects = {"ref": [], "bbox": [[100, 50, 200, 150], [8, 8], [40, 20]], "image_id": [1, 0, 1]}
    rows = [
        {"id": "tags", "images": ["0.jpg", "wide.jpg"], "messages": turns("Where?", "<bbox>" * 3), "objects": objects},
        {"id": "text", "image": "wide.jpg", "messages": turns("Where?", '{"bbox_2d": [100, 50, 200, 150]}')},
    ]
    prepare(files.write_jsonl(folder / "rows.jsonl", rows), folder / "out", "--max-side", 100)
    found = {sample.key: sample.fields for sample in samples_of(folder / "out")}
    assert json.loads(found["tags"]["json"])["objects"]["bbox"] == [[25, 12.5, 50, 37.5], [8, 8], [10, 5]]
    assert found["text"]["jpg"] == (folder / "wide.jpg").read_bytes() and "not shrunk" in capsys.readouterr().out


@pytest.mark.parametrize("filepath", ["val2014", "gone"])
def test_karpathy_s_file_keeps_its_own_splits(folder, filepath):
    (folder / "val2014").symlink_to(folder / "frames")
    stated = {"1.jpg": "restval", "2.jpg": "val", "10.jpg": "test"}
    images = [
        {
            "filepath": filepath,
            "filename": name,
            "split": split,
            "sentences": [{"raw": f"{split}\n"}, {"raw": "a card"}],
        }
        for name, split in stated.items()
    ]
    (folder / "dataset_coco.json").write_text(json.dumps({"dataset": "coco", "images": images}))
    jobs.run("tools.prepare", folder / "dataset_coco.json", folder / "out")
    found = [list(captions_in(folder / "out" / split).values()) for split in ("train", "val", "test")]
    assert found == [[[split, "a card"]] for split in stated.values()]


def test_split_subfolders_and_a_split_column_are_kept(folder):
    stated = {"0.jpg": "Train", "1.jpg": "train", "2.jpg": "test"}
    source = write_table(folder / "rows.csv", [["file", "text", "split"], *([n, n, s] for n, s in stated.items())])
    prepare(source, folder / "a", "--val", 0.5)
    assert list(captions_in(folder / "a/test")) == ["2.jpg"] and len(samples_of(folder / "a/val")) == 1
    for split in ("train", "valid"):
        (folder / "in" / split).mkdir(parents=True)
        (folder / f"in/{split}/a.jpg").write_bytes(files.jpeg(0))
    assert list(captions_in(prepare(folder / "in", folder / "b") / "val")) == ["valid/a.jpg"]


@pytest.mark.parametrize("gap", ["\t", " ", ","])
def test_flickr_s_token_file(folder, gap):
    lines = [f"0.jpg#0{gap}A dog runs .", f"0.jpg#1{gap}A sign reads #1 .", f"1.jpg#0{gap}A cat"]
    (folder / "results.token").write_text("\n".join(lines))
    assert captions_in(prepare(folder / "results.token", folder / "out")) == {
        "0.jpg": ["A dog runs .", "A sign reads #1 ."],
        "1.jpg": ["A cat"],
    }


@pytest.mark.parametrize("name", ["images.zip", "rows.jsonl", "rows.csv"])
def test_media_that_are_still_zipped_get_advice_to_unzip_them(tmp_path, name):
    (tmp_path / "images.zip").write_bytes(b"PK\x03\x04\xff\xfe")
    files.write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.jpg", "caption": "red"}])
    (tmp_path / "rows.csv").write_text("a.jpg,red\n")
    with pytest.raises(DataError, match="unzip it"):
        prepare(tmp_path / name, tmp_path / "out")


def test_the_datasets_library_loads_samples_whose_members_differ(folder):
    for index in range(8):
        name = folder / "in" / ("cat", "dog")[index % 2] / f"{index}.{('jpg', 'png', 'jpg')[index % 3]}"
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_bytes(files.jpeg(index, kind="PNG" if index % 3 == 1 else "JPEG"))
    (folder / "in/dog/7.txt").write_text("seven")
    prepare(folder / "in", folder / "out", "--val", 0.25, "--shard-size", 4)
    loaded = datasets.load_dataset(str(folder / "out"), cache_dir=folder / "cache")
    rows = [row for split in ("train", "validation") for row in loaded[split]]
    assert len(loaded["validation"]) == 2 and all((row["jpg"] or row["png"]).size == (48, 32) for row in rows)
    assert sorted((row["json"]["label"], row["txt"] or "") for row in rows) == (
        [("cat", "")] * 4 + [("dog", "")] * 3 + [("dog", "seven")]
    )
    names = ("llava", "many", "parts", "flat", "text", "choices", "preference")
    prepare(files.write_jsonl(folder / "rows.jsonl", [ROWS[name] | {"id": name} for name in names]), folder / "rows")
    loaded = datasets.load_dataset(str(folder / "rows/train"), split="train", cache_dir=folder / "cache")
    by_key = {row["__key__"]: row for row in loaded}
    assert by_key["text"]["json"]["messages"] == ROWS["text"]["messages"] and by_key["many"]["11.jpg"].width == 32


def test_the_datasets_library_loads_arrow_output_beside_a_list_of_skips(folder):
    source = write_table(folder / "rows.csv", [[f"{index}.jpg", f"card {index}"] for index in range(13)])
    prepare(source, folder / "out", "--format", "arrow", "--val-last", 2)
    loaded = datasets.load_dataset(str(folder / "out"), cache_dir=folder / "cache")
    assert "12.jpg" in (folder / "out/skipped.txt").read_text() and len(loaded["train"]) == 10
    assert sorted(loaded["validation"]["caption"]) == [["card 8"], ["card 9"]]


def test_output_is_repeatable_and_replaces_one_in_format_1(folder):
    source = write_table(folder / "rows.csv", [[f"{index}.jpg", "a card"] for index in range(12)])
    files.write_tar(folder / "b/train/00000.tar", files.captioned(3))
    (folder / "b/train/shards.json").write_text('{"format": 1, "counts": {"00000.tar": 3}}')
    assert read_index(str(folder / "b/train")).counts == {"00000.tar": 3}
    assert len(next(iter(make_loader(str(folder / "b"))))["keys"]) == 3
    first, second = (
        {path.relative_to(output): path.read_bytes() for path in output.rglob("*") if path.is_file()}
        for output in (prepare(source, folder / "a"), prepare(source, folder / "b", "--overwrite", "--workers", 3))
    )
    assert first == second


def test_the_index_has_each_sample_s_first_byte_and_takes_shards_from_several_writers(tmp_path):
    for prefix in "ab":
        with ShardWriter(tmp_path, 4, prefix=prefix, about={"made by": "x"}) as shards:
            for key, members in files.captioned(5, "é" * 80):
                shards.write(key, members)
    assert read_index(str(tmp_path)).counts == {"a00000.tar": 4, "a00001.tar": 1, "b00000.tar": 4, "b00001.tar": 1}
    with tarfile.open(tmp_path / "a00000.tar") as archive:
        starts = [member.offset for member in archive if member.name.endswith(".jpg")]
    assert parse_offsets((tmp_path / "a00000.offsets").read_bytes())[:-1] == starts
    with pytest.raises(DataError, match="were written with"), ShardWriter(tmp_path, 1, prefix="c") as shards:
        shards.write("a", {"txt": b"x"})
    assert not list(tmp_path.glob("*c0*.tar*"))
