"""Folders as people bring them. They are written with the libraries that people use, where there is one."""

import io
import json
import zipfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data import BadSample, DataError, make_loader
from data.media import images
from data.settings import DataConfig, Limits, SourceConfig
from data.sources import open_sources
from tests.support import files


def samples_of(path, role="train", **settings):
    return list(open_sources([SourceConfig(str(path), **settings)], role, DataConfig())[0])


def captions_of(path, role="train", **settings):
    return [caption for sample in samples_of(path, role, **settings) for caption in sample.captions()]


def write(folder, contents):
    """A picture for each name whose content is None."""
    for seed, (name, content) in enumerate(contents.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = files.jpeg(seed) if content is None else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def captioned(*names):
    return {f"{name}.{suffix}": content for name in names for suffix, content in (("jpg", None), ("txt", name))}


def dataset(*captions):
    return datasets.Dataset.from_dict({"image": [files.jpeg(0)] * len(captions), "caption": list(captions)})


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("train2017", "val2017", "test2017"),
        ("images/train", "images/valid", "images/test"),
        ("train/cat", "dev/cat", "test/cat"),
        ("cat/train", "cat/val", "cat/test"),
    ],
)
def test_split_subfolders_give_each_role_its_own(tmp_path, folders):
    train, val, test = (f"{folder}/1" for folder in folders)
    write(tmp_path, captioned(train, val, test))
    assert (captions_of(tmp_path), captions_of(tmp_path, "val")) == ([train], [val])
    assert captions_of(tmp_path, split="test") == [test] and len(captions_of(tmp_path, split="all")) == 3
    parent = folders[0].replace("train", "").strip("/")
    assert samples_of(tmp_path)[0].label() == (parent if "/" in folders[0] else None)


def test_a_class_named_train_is_not_a_split(tmp_path):
    classes = ["bullet_train", "bus", "car", "plane", "test_tube"]
    write(tmp_path, {f"{name}/1.jpg": None for name in classes})
    assert [sample.label() for sample in samples_of(tmp_path)] == classes


def test_a_missing_split_is_refused_and_files_outside_the_splits_are_reported(tmp_path, caplog):
    write(tmp_path, captioned("train/1", "test/1") | {"cover.png": None})
    assert captions_of(tmp_path) == ["train/1"] and "1 .png (cover.png), which lie outside" in caplog.text
    with pytest.raises(DataError, match="no val files; its splits are test, train"):
        samples_of(tmp_path, "val")
    assert captions_of(tmp_path / "test", "val") == ["test/1"]


@pytest.mark.parametrize("names", [("train/0.tar", "val/0.tar"), ("in1k-train-0.tar", "in1k-validation-0.tar")])
@pytest.mark.parametrize("spelling", ["{}", "wds://{}", "memory://{}"])
def test_a_folder_of_shards_with_splits_gives_each_role_its_own(tmp_path, names, spelling):
    for name, count in zip(names, (3, 2), strict=True):
        files.write_tar(tmp_path / name, files.captioned(count))
    fsspec.filesystem("memory").put(f"{tmp_path}/", str(tmp_path), recursive=True)
    path = spelling.format(tmp_path)
    assert [len(samples_of(path)), len(samples_of(path, "val")), len(samples_of(path, split="all"))] == [3, 2, 5]
    assert len(samples_of(f"{tmp_path}/**/*.tar")) == 5


@pytest.mark.parametrize("spelling", ["{}", "arrow://{}", "datasets://{}", "{}/train", "{}/train/*.arrow"])
def test_a_saved_dataset_is_only_the_files_that_its_state_lists(tmp_path, spelling):
    datasets.DatasetDict(train=dataset("a", "b", "c"), test=dataset("t")).save_to_disk(
        tmp_path, num_shards={"train": 2, "test": 1}
    )
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"caption": "left over"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert captions_of(spelling.format(tmp_path)) == ["a", "b", "c"]
    assert captions_of(tmp_path, "val", split="test") == ["t"]


def test_a_saved_dataset_that_lacks_a_file_or_has_two_training_splits_is_refused(tmp_path):
    datasets.DatasetDict(train_sft=dataset("a"), train_gen=dataset("b")).save_to_disk(tmp_path)
    with pytest.raises(DataError, match="set the source's split to train_sft or train_gen"):
        samples_of(tmp_path)
    assert captions_of(tmp_path, split="train_gen") == ["b"]
    next(tmp_path.glob("train_gen/*.arrow")).unlink()
    with pytest.raises(DataError, match=r"data-00000-of-00001\.arrow does not exist"):
        samples_of(tmp_path, split="train_gen")


def test_class_numbers_come_with_their_names(tmp_path):
    colour = datasets.ClassLabel(names=["red", "blue"])
    features = datasets.Features({"Label": colour, "tags": [colour], "box": {"kind": colour}})
    table = datasets.Dataset.from_dict({"Label": [1], "tags": [[0]], "box": [{"kind": 0}]}, features)
    table.save_to_disk(tmp_path)
    (sample,) = samples_of(tmp_path)
    assert sample.label() == 1 and sample.class_names == dict.fromkeys(("label", "tags", "box.kind"), colour.names)


def test_a_clone_of_a_hub_dataset_gives_its_split(tmp_path):
    write(tmp_path, {"README.md": "# A set", "assets/teaser.png": None, ".git/x.parquet": "no"})
    dataset("a", "b").to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    dataset("t").to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    assert (captions_of(tmp_path), captions_of(tmp_path, split="test")) == (["a", "b"], ["t"])
    write(tmp_path, {"data/train-00000-of-00001.parquet": "version https://git-lfs.github.com/spec/v1\n"})
    with pytest.raises(DataError, match="git lfs pull"):
        samples_of(tmp_path)


def test_a_clone_s_card_names_its_configurations_and_splits(tmp_path):
    card = """---
configs:
- config_name: charts
  data_files:
  - {split: train, path: charts/a-*}
  - {split: validation, path: [charts/b-0.parquet]}
- config_name: maps
  data_files: maps/*.parquet
---
# Text: that is [not YAML
"""
    write(tmp_path, {"README.md": card})
    for name in ("charts/a-0", "charts/a-1", "charts/b-0", "maps/x"):
        dataset(name).to_parquet(tmp_path / f"{name}.parquet")
    for config, role, split in (
        ("charts", "train", "train"),
        ("charts", "val", "validation"),
        ("maps", "train", "train"),
    ):
        theirs = datasets.load_dataset(str(tmp_path), config, split=split, streaming=True)
        assert captions_of(tmp_path, role, config=config) == [row["caption"] for row in theirs]
    with pytest.raises(DataError, match="several configurations: set the source's config to one of charts, maps"):
        samples_of(tmp_path)


def _parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


ROWS = [{"file_name": "sub/b.jpg", "text": "two, 猫"}, {"file_name": "./a.jpg", "text": "one"}]
METADATA = {
    "metadata.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "metadata.parquet": _parquet(ROWS),
    "metadata.csv": 'file_name,text\nsub/b.jpg,"two, 猫"\na.jpg,one\n',
    "Metadata.CSV": "My set\r\n\r\nCaption;Image\r\ntwo, 猫;sub\\b.jpg\r\n;\r\none;a.jpg\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("inside", ["", "train/"])
def test_a_metadata_file_describes_the_pictures_beside_it(tmp_path, caplog, name, inside):
    contents = {"a.jpg": None, "sub/b.jpg": None, "unlisted.jpg": None, name: METADATA[name]}
    write(tmp_path, {inside + file: content for file, content in contents.items()})
    if inside:
        write(tmp_path, {"test/a.jpg": None, "test/metadata.jsonl": '{"file_name": "a.jpg", "text": "held back"}'})
    (batch,) = make_loader(str(tmp_path))
    assert (batch["keys"], batch["captions"]) == ([f"{inside}a.jpg", f"{inside}sub/b.jpg"], ["one", "two, 猫"])
    assert "unlisted.jpg), which the metadata file does not name" in caplog.text


def test_metadata_with_several_pictures_a_bad_line_and_an_edit(tmp_path):
    row = {"file_names": ["b.jpg", "a.jpg"], "question": "Same?", "answer": "no"}
    write(tmp_path, {"a.jpg": None, "b.jpg": None, "metadata.jsonl": json.dumps(row) + "\n{oops\n"})
    good, bad = samples_of(tmp_path)
    assert good.find("image") == ["b.jpg", "a.jpg"] and good.fields["answer"] == "no"
    assert bad.error.reason == "invalid_json" and "metadata.jsonl line 2" in bad.origin
    write(tmp_path, {"metadata.jsonl": json.dumps(row | {"answer": "not at all"})})
    assert [sample.fields["answer"] for sample in samples_of(tmp_path)] == ["not at all"]


def test_a_metadata_file_about_something_else_is_reported_and_the_pictures_are_read(tmp_path, caplog):
    write(tmp_path, captioned("a") | {"metadata.csv": "id,age\na,3\n"})
    assert captions_of(tmp_path) == ["a"] and "1 .csv (metadata.csv)" in caplog.text


@pytest.mark.parametrize("with_txt", [True, False])
def test_img2dataset_s_files_output_is_its_pictures(tmp_path, caplog, with_txt):
    for key in ("000000", "000002"):
        about = json.dumps({"caption": f"shade {key}", "url": "http://example.org/0.jpg", "key": key})
        write(tmp_path, {f"00000/{key}.jpg": None, f"00000/{key}.json": about})
        write(tmp_path, {f"00000/{key}.txt": f"shade {key}"} if with_txt else {})
    write(tmp_path, {"00000.parquet": _parquet([{"caption": "failed"}] * 3), "00000_stats.json": "{}"})
    (batch,) = make_loader(str(tmp_path))
    assert batch["captions"] == ["shade 000000", "shade 000002"] and batch["labels"] == [None, None]
    assert "passed over" not in caplog.text


def test_files_that_are_passed_over_are_counted_by_suffix_at_every_launch(tmp_path, caplog):
    write(tmp_path / "in", captioned("a") | {"b.CR2": "raw", "c.cr2": "raw", "b.txt": "lost", "README.md": "about"})
    write(tmp_path / "tars", {"more.zip": "PK"})
    files.write_tar(tmp_path / "tars/0.tar", files.captioned(1))
    for _ in range(2):
        caplog.clear()
        assert len(samples_of(tmp_path / "in")) == len(samples_of(tmp_path / "tars")) == 1
        assert "passed over 2 .cr2 (b.CR2), 1 .txt (b.txt)\n" in caplog.text and "1 .zip (more.zip)" in caplog.text


def test_yolo_boxes_are_not_captions(tmp_path, caplog):
    write(tmp_path / "boxes", {"a.jpg": None, "a.txt": "0 0.5 0.5 0.25 1\n3 .1 .2 .1 .1\n", "b.jpg": None, "b.txt": ""})
    assert captions_of(tmp_path / "boxes") == [] and "YOLO boxes" in caplog.text
    assert captions_of(write(tmp_path / "digits", {"a.jpg": None, "a.txt": "0 1 1 0 1"})) == ["0 1 1 0 1"]


def test_jfif_is_read_and_heic_says_what_it_needs(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(images, "_heif_reader", lambda: False)
    write(tmp_path, {"a.HEIC": b"\0\0\0\x18ftypheic" + bytes(64), "b.jfif": None})
    assert [batch["keys"] for batch in make_loader(str(tmp_path))] == [["b.jfif"]]
    assert "a.HEIC (HEIC needs one more package: `pip install pillow-heif`)" in caplog.text
    with pytest.raises(BadSample, match="git lfs pull"):
        images.decode_image(b"version https://git-lfs.github.com/spec/v1\n", Limits())


def test_heic_is_read_upright_where_its_package_is_installed():
    pillow_heif = pytest.importorskip("pillow_heif")
    stored = Image.new("RGB", (64, 32), "blue")
    stored.paste("red", (0, 0, 32, 32))
    stored.getexif()[0x0112] = 6
    stored.info["exif"] = stored.getexif().tobytes()
    pillow_heif.register_heif_opener()
    stored.save(buffer := io.BytesIO(), "HEIF")
    upright = images.decode_image(buffer.getvalue(), Limits())
    assert upright.size == (32, 64) and upright.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=12)


@pytest.mark.parametrize("path", ["images.zip", "renamed.tar", ""])
def test_a_zip_is_met_with_advice_to_unzip_it(tmp_path, path):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("a.jpg", files.jpeg(0))
    files.write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.jpg", "caption": "red"}])
    if path == "renamed.tar":
        (tmp_path / "images.zip").rename(tmp_path / path)
    with pytest.raises(DataError, match="unzip it"):
        samples_of(tmp_path / path)


@pytest.mark.parametrize("sequential", [False, True])
def test_dots_in_a_tar_s_file_names_do_not_merge_samples(tmp_path, sequential):
    shots = [(f"shot 10.15.{i:02d}", {"jpg": files.jpeg(i), "txt": b"%d" % i}) for i in range(40)]
    pair = ("pair", {"left.jpg": files.jpeg(0), "right.jpg": files.jpeg(1), "txt": b"both"})
    path = files.write_tar(tmp_path / "0.tar", [*shots, pair])
    assert [(sample.key, sample.fields) for sample in samples_of(path, sequential=sequential)] == [*shots, pair]
    assert captions_of(path, sequential=sequential, skip=17, take=2) == ["17", "18"]
