import io
import json

import numpy as np
import pyarrow as pa
import pytest
import webdataset
from PIL import Image
from scipy.io import savemat

from data import DataError, make_loader
from data.settings import DataConfig, SourceConfig
from data.sources import open_sources
from data.sources.writers import ShardWriter
from tests.support import files, jobs
from tools.preparing.outputs import Shards
from training import RunError

EXPECTED = {"a.jpg": ["one, two; three", "again"], "b.v2.jpg": ['a "猫" sits']}
CLEAN = 'a.jpg,"one, two; three"\nb.v2.jpg,"a ""猫"" sits"\na.jpg,again\n'
TABLES = {
    "no header": CLEAN,
    "header": "Image,Caption\n" + CLEAN,
    "title and empty rows": "My captions,\n\n,\nfile,text\n\n" + CLEAN.replace("\nb", "\n,\n\nb") + ",\n",
    "semicolons": 'a.jpg;"one, two; three"\r\nb.v2.jpg;"a ""猫"" sits"\r\na.jpg;again\r\n',
    "sep line": 'sep=;\nid;caption;image\n1;"one, two; three";a.jpg\n2;"a ""猫"" sits";b.v2.jpg\n3;again;.\\a.jpg',
    "unquoted tabs": 'a.jpg\tone, two; three\nb.v2.jpg\ta "猫" sits\na.jpg\tagain\n',
    "quoted line feeds": CLEAN.replace("two; ", "two;\n").replace("again", '"again\n"'),
    "a column a caption": 'image,caption_1,caption_2\na.jpg,"one, two; three",again\nb.v2.jpg, "a ""猫"" sits",\n',
    "pipes and a number": (
        'image_name| comment_number| comment\na.jpg| 0| one, two; three\nb.v2.jpg| 0| a "猫" sits\na.jpg| 1| again\n'
    ),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for seed, name in enumerate(EXPECTED):
        (tmp_path / "images" / name).write_bytes(files.jpeg(seed))
    return tmp_path


def prepare(source, output, *words):
    jobs.run("tools.prepare", source, output, *words)
    return {split.name: shards_in(split) for split in output.iterdir() if split.is_dir()}


def shards_in(folder):
    """Read back by the webdataset library."""
    rows = [
        json.loads(sample["json"])
        for path in sorted(folder.glob("*.tar"))
        for sample in webdataset.WebDataset(str(path), shardshuffle=False)
    ]
    assert sum(json.loads((folder / "shards.index").read_text())["counts"].values()) == len(rows)
    return {row["file"]: row["captions"] for row in rows}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(folder, name, encoding):
    (folder / "table.csv").write_bytes(TABLES[name].encode(encoding))
    assert prepare(folder / "table.csv", folder / "out", "--val", 0) == {"train": EXPECTED}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,café\n".encode("cp1252"), "--encoding"),
        (b"a.jpg,one\nb.v2.jpg,two, three\na.jpg,four\n", "line 2 has 3 cells"),
        (b'a.jpg,"one\nb.v2.jpg,two\n', "line 1: its quotes do not pair up"),
        (b'a.jpg,"one\nb.v2.jpg,two"\n', "opens on line 1 is never closed"),
        (b"file,english,french\na.jpg,one,un\n", "its columns are file, english, french. Name one with --text-column"),
        (b"one,two\n", "no column of image or video file names"),
        (b"elsewhere.jpg,one\n", "Give the folder with --media"),
    ],
)
def test_an_unclear_table_gets_a_message_that_names_the_cause(folder, content, message):
    (folder / "table.csv").write_bytes(content)
    with pytest.raises(DataError, match=f"table.csv.*{message}"):
        prepare(folder / "table.csv", folder / "out")
    assert not list((folder / "out").iterdir())


def test_json_lines_coco_and_sidecars_give_the_same_samples(folder):
    pairs = [(name, caption) for name, captions in EXPECTED.items() for caption in captions]
    files.write_jsonl(folder / "rows.jsonl", [{"file_name": name, "Text": caption} for name, caption in pairs])
    coco = {
        "info": {},
        "images": [{"id": name, "file_name": name} for name in EXPECTED],
        "annotations": [{"image_id": n, "caption": c} for n, c in pairs],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    for name in ("rows.jsonl", "coco.json"):
        assert prepare(folder / name, folder / name[:4], "--val", 0) == {"train": EXPECTED}
    (folder / "images/a.txt").write_text("one\n")
    (folder / "images/a.png").write_bytes(files.jpeg(5, kind="PNG"))
    files.write_video(folder / "images/clip.mp4")
    assert prepare(folder / "images", folder / "side", "--val", 0) == {
        "train": {"a.jpg": ["one"], "a.png": ["one"], "b.v2.jpg": [], "clip.mp4": []}
    }
    assert len({key for batch in make_loader(str(folder / "side/train")) for key in batch["keys"]}) == 4


def test_icdar_words_are_joined(folder):
    (folder / "gt").mkdir()
    (folder / "gt/gt_a.txt").write_text(
        "1,2,3,4,5,6,7,8,###\r\n1,2,3,4,5,6,7,8,$1,000\r\n\r\n-1,2,3,4,5,6,7,8,Exit\r\n", encoding="utf-8-sig"
    )
    (folder / "gt/gt_b.v2.txt").write_text("1,2,3,4,5,6,7,8,###\n")
    assert prepare(folder, folder / "out", "--val", 0) == {"train": {"a.jpg": ["$1,000 Exit"]}}
    assert "gt_b.v2.txt: it has no readable word" in (folder / "out/skipped.txt").read_text()


def test_icdar_s_trailing_commas_are_not_part_of_its_words(folder):
    (folder / "gt_a.txt").write_text("".join(f"1,2,3,4,5,6,7,8,{word},\n" for word in ("###", "Stop,", "go")))
    assert prepare(folder, folder / "out", "--val", 0) == {"train": {"a.jpg": ["Stop, go"]}}


def test_synthtext_is_split_by_background_into_arrow_files(tmp_path):
    names = [f"{folder}/ballet_{background}_{folder}.jpg" for background in range(10) for folder in (1, 2, 3)]
    cells = {name: np.empty((1, len(names)), object) for name in ("imnames", "txt", "wordBB")}
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(files.jpeg(index))
        cells["imnames"][0, index], cells["wordBB"][0, index] = np.array([name]), np.zeros((2, 4))
        cells["txt"][0, index] = np.array(["Lines:\nI lost  ", f"w{index}"])
    savemat(tmp_path / "gt.mat", cells)
    jobs.run("tools.prepare", tmp_path / "gt.mat", tmp_path / "synthtext", "--format", "arrow", "--val", 0.2)
    train, val = (
        pa.ipc.open_file(tmp_path / f"synthtext/synthtext_{split}.arrow").read_all().to_pylist()
        for split in ("train", "val")
    )
    assert (len(train), len(val)) == (24, 6) and len({row["image_id"].split("_")[1] for row in val}) == 2
    assert all(
        row["caption"] == [f"Lines: I lost w{names.index(row['image_id'])}"] and row["split"] == "val" for row in val
    )


def test_the_split_is_seeded_images_shrink_and_broken_ones_are_listed(tmp_path):
    for index in range(20):
        (tmp_path / "in" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / "ab"[index % 2] / f"{index:02d}.jpg").write_bytes(
            files.jpeg(index, (100, 50))[: 400 if index == 0 else None]
        )
    first, again, other = (
        prepare(tmp_path / "in", tmp_path / name, "--val", 0.25, "--seed", seed, "--max-side", 40, "--shard-size", 4)
        for name, seed in (("x", 1), ("y", 1), ("z", 2))
    )
    assert first == again != other and len(first["train"]) + len(first["val"]) == 19
    assert "00.jpg: cannot decode" in (tmp_path / "x/skipped.txt").read_text()
    samples = list(open_sources([SourceConfig(str(tmp_path / "x/train"))], "train", DataConfig())[0])
    assert {(Image.open(io.BytesIO(s.find("image"))).size, s.label() == s.key[0]) for s in samples} == {
        ((40, 20), True)
    }
    with pytest.raises(RunError, match="--overwrite"):
        prepare(tmp_path / "in", tmp_path / "x")
    assert sorted(prepare(tmp_path / "in", tmp_path / "x", "--val-last", 2, "--overwrite")["val"]) == [
        "b/17.jpg",
        "b/19.jpg",
    ]


def test_an_interruption_leaves_no_half_shard_and_keeps_the_earlier_output(folder, monkeypatch):
    before, write = prepare(folder / "images", folder / "out", "--val", 0), Shards.write

    def interrupted(writer, *rest):
        write(writer, *rest)
        raise KeyboardInterrupt

    monkeypatch.setattr(Shards, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(folder / "images", folder / "out", "--val", 0, "--overwrite")
    assert sorted(path.name for path in (folder / "out").iterdir()) == [".huggingface.yaml", "train"]
    assert shards_in(folder / "out/train") == before["train"]
    with ShardWriter(folder / "direct", 2) as shards:
        shards.write("a", {"txt": b"x"})
        assert not list((folder / "direct").glob("*.tar"))


def test_real_annotations(real_data, tmp_path):
    coco = prepare(real_data / "coco-original/captions_train2017.json", tmp_path / "coco", "--val", 0.2)
    assert (len(coco["train"]), len(coco["val"])) == (40, 10) and min(map(len, coco["train"].values())) >= 5
    small = prepare(real_data / "coco-small/captions.csv", tmp_path / "small", "--val-last", 200)
    assert sorted(small["val"]) == sorted(path.name for path in (real_data / "coco-small/images").iterdir())[1000:]
    jobs.run("tools.prepare", real_data / "icdar2015", tmp_path / "icdar", "--format", "arrow")
    assert jobs.train("mlm", tmp_path / "run", tmp_path / "icdar")[-1]["source/icdar/samples"] == 32
