"""Detection sets through `prepare`. Each picture has painted rectangles, and the stored boxes must cover them."""

import io
import json

import numpy as np
import pytest
import webdataset
import yaml
from PIL import Image, ImageOps

from data import DataError
from tests.support import jobs

SIZE = (200, 120)
COLOURS = {"red": (255, 0, 0), "no": (0, 0, 255)}  # YAML would read the second name as False
SCENES = {
    "a": [("no", (120, 20, 180, 60)), ("red", (10, 30, 70, 110))],
    "b.v2": [("red", (100, 10, 160, 50))],
    "empty": [],
}


def paint(path, boxes, orientation=1):
    picture = Image.new("RGB", SIZE, "white")
    for label, corners in boxes:
        picture.paste(COLOURS[label], corners)
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, exif=exif, quality=95, subsampling=0)


def write_coco(folder, orientation=1, change=lambda content: None):
    images, annotations = [], []
    for number, (name, boxes) in enumerate(SCENES.items()):
        paint(folder / f"train2017/{name}.jpg", boxes, orientation)
        images.append({"id": number, "file_name": f"{name}.jpg", "width": SIZE[0], "height": SIZE[1]})
        for label, (x1, y1, x2, y2) in boxes:
            category = 7 * list(COLOURS).index(label)
            annotations.append({"image_id": number, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": 7 * index, "name": name} for index, name in enumerate(COLOURS)]
    content = {"categories": categories, "annotations": annotations, "images": images}
    change(content)
    (folder / "annotations").mkdir()
    (folder / "annotations/instances.json").write_text(json.dumps(content), encoding="utf-16")
    return folder / "annotations/instances.json"


def write_voc(folder, orientation=1):
    (folder / "Annotations").mkdir(parents=True)
    for name, boxes in SCENES.items():
        paint(folder / f"JPEGImages/{name}.jpg", boxes, orientation)
        objects = "".join(
            f"<object><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><name>{label}</name><bndbox>"
            f"<xmax>{x2}</xmax><xmin>{x1}.0</xmin><ymax>{y2}</ymax><ymin> {y1} </ymin></bndbox></object>"
            for label, (x1, y1, x2, y2) in boxes
        )
        size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
        text = f"<annotation><filename>renamed.png</filename>{size}{objects}</annotation>"
        (folder / f"Annotations/{name}.xml").write_text(text, encoding="utf-8-sig")
    return folder


def write_yolo(folder, orientation=1, images="images", labels="labels"):
    (folder / labels).mkdir(parents=True)
    for name, boxes in SCENES.items():
        paint(folder / f"{images}/{name}.jpg", boxes, orientation)
        lines = []
        for label, corners in boxes:
            x1, y1, x2, y2 = np.array(corners) / (SIZE * 2)
            outline, box = (x1, y2, x2, y2, (x1 + x2) / 2, y1), ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
            lines.append(" ".join(map(str, (list(COLOURS).index(label), *(outline if label == "no" else box)))))
        if lines:
            (folder / f"{labels}/{name}.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (folder / "data.yaml").write_text("names: [red, no]\n")
    return folder


def prepared(source, output, *words, split="train"):
    """For each key: the question, the class that it asks for, the answer's labelled boxes, and the upright picture."""
    jobs.run("tools.prepare", source, output, "--val", 0, *words)
    found = {}
    for sample in webdataset.WebDataset(str(output / split / "00000.tar"), shardshuffle=False):
        row = json.loads(sample["json"])
        question, answer = (message["content"] for message in row["messages"])
        refs, boxes = row["objects"]["ref"], row["objects"]["bbox"]
        assert len(refs) == (question + answer).count("<ref-object>") and len(boxes) == answer.count("<bbox>")
        assert (answer == "[]") == (not boxes)
        labelled = list(zip(refs[len(refs) - len(boxes) :], boxes, strict=True))
        found[sample["__key__"]] = labelled, ImageOps.exif_transpose(Image.open(io.BytesIO(sample["jpg"])))
    return found


def assert_boxes_cover_the_paint(found):
    boxes = [(label, box, picture) for labelled, picture in found.values() for label, box in labelled]
    assert boxes
    for label, box, picture in boxes:
        rows, columns = np.nonzero(np.abs(np.asarray(picture, int) - COLOURS[label]).sum(-1) < 200)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5)


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
@pytest.mark.parametrize("max_side", [1000, 90])
def test_each_form_gives_the_same_questions_and_boxes_that_cover_their_objects(tmp_path, write, max_side):
    found = prepared(write(tmp_path / "in"), tmp_path / "out", "--max-side", max_side, "--absent", 2)
    assert {
        key.removeprefix("JPEGImages_").removeprefix("images_"): [label for label, _ in boxes]
        for key, (boxes, _) in found.items()
    } == {
        **{"a_all": ["red", "no"], "a_red": ["red"], "a_no": ["no"]},
        **{"b_v2_all": ["red"], "b_v2_red": ["red"], "b_v2_no": []},
        **{"empty_all": [], "empty_red": [], "empty_no": []},
    }
    assert {picture.width for _, picture in found.values()} == {min(max_side, SIZE[0])}
    assert_boxes_cover_the_paint(found)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_drawn_without_the_exif_rotation_are_turned_with_the_picture(tmp_path, orientation, capsys):
    told = ["--box-frame", "stored"] if orientation < 5 else []  # a quarter turn shows in the stated size
    source = write_voc(tmp_path / "in", orientation)
    assert_boxes_cover_the_paint(prepared(source, tmp_path / "whole", *told))
    assert_boxes_cover_the_paint(prepared(source, tmp_path / "small", "--max-side", 90, *told))
    prepared(write_yolo(tmp_path / "yolo", orientation), tmp_path / "unknown")
    assert "taken to be upright (see --box-frame): 3" in capsys.readouterr().out


def test_boxes_drawn_on_the_upright_picture_stay_and_those_of_a_resized_one_are_scaled(tmp_path):
    source = write_coco(tmp_path)
    picture = Image.open(tmp_path / "train2017/a.jpg").transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.save(tmp_path / "train2017/a.jpg", exif=exif, quality=95)
    Image.open(tmp_path / "train2017/b.v2.jpg").resize((100, 60)).save(tmp_path / "train2017/b.v2.jpg", quality=95)
    assert_boxes_cover_the_paint(prepared(source, tmp_path / "out"))


def test_a_crowd_is_neither_a_box_nor_an_absence_and_a_wrong_box_skips_its_picture(tmp_path):
    def change(content):
        content["annotations"][0]["bbox"] = [190, 0, 150, 10]
        content["annotations"].append({"image_id": 1, "category_id": 7, "bbox": [0, 0, 9, 9], "iscrowd": 1})

    found = prepared(write_coco(tmp_path, change=change), tmp_path / "out", "--find", "class", "--absent", 2)
    assert sorted(found) == ["b_v2_red", "empty_no", "empty_red"]
    assert "a.jpg: the no at [190.0, 0.0, 340.0, 10.0] does not lie in" in (tmp_path / "out/skipped.txt").read_text()


@pytest.mark.parametrize("name", [None, " "])
def test_a_box_of_a_class_without_a_name_skips_its_picture(tmp_path, name):
    source = write_coco(tmp_path, change=lambda content: content["categories"][1].update(name=name))
    assert sorted(prepared(source, tmp_path / "out", "--find", "all")) == ["b_v2_all", "empty_all"]
    assert "named category" in (tmp_path / "out/skipped.txt").read_text()


def test_a_detection_set_keeps_its_own_splits(tmp_path):
    write_voc(tmp_path / "voc")
    (tmp_path / "voc/ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "a\nempty\n", "val": "b.v2\n", "trainval": "a\nb.v2\n", "red_val": "a -1\n"}.items():
        (tmp_path / f"voc/ImageSets/Main/{name}.txt").write_text(text)
    assert list(prepared(tmp_path / "voc", tmp_path / "a", "--find", "all", split="val")) == ["JPEGImages_b_v2_all"]
    for part in ("first", "second"):
        write_yolo(tmp_path / "yolo", images=f"{part}/images", labels=f"{part}/labels")
    paint(tmp_path / "yolo/test/images/unlabelled.jpg", SCENES["a"])
    settings = {"train": "../first/images", "val": "../second/images", "names": {0: "red", 1: "no"}}
    (tmp_path / "yolo/data.yaml").write_text(yaml.safe_dump(settings))
    found = prepared(tmp_path / "yolo/data.yaml", tmp_path / "b", "--find", "all", split="val")
    assert len(found) == 3 and all(key.startswith("second") for key in found)
    assert "unlabelled.jpg: no picture of its folder has a label file" in (tmp_path / "b/skipped.txt").read_text()


def test_yolo_labels_beside_their_pictures_need_the_names_of_their_classes(tmp_path):
    folder = write_yolo(tmp_path / "in", images=".", labels=".")
    (folder / "data.yaml").unlink()
    with pytest.raises(DataError, match=r"no data\.yaml or classes\.txt"):
        prepared(folder, tmp_path / "out")
    (folder / "classes.txt").write_text("red\nno\n")
    assert_boxes_cover_the_paint(prepared(folder, tmp_path / "out"))


@pytest.mark.parametrize("name", ["raccoon", "coco-original/instances_train2017.json"])
def test_real_boxes_prepare_check_and_train(real_data, tmp_path, capsys, name):
    jobs.run("tools.prepare", real_data / name, tmp_path / "boxes", "--max-side", 256)
    assert not (tmp_path / "boxes/skipped.txt").exists()
    capsys.readouterr()
    _, *words = jobs.arguments("vlm", tmp_path / "checked", tmp_path / "boxes")
    jobs.run("tools.check", *words, "--samples", 16, "--json")
    report = json.loads(capsys.readouterr().out)
    answers = [json.loads(sample["target"].removesuffix("<|im_end|>")) for sample in report["samples"]]
    numbers = [number for answer in answers for entry in answer for number in entry["bbox_2d"]]
    assert not report["skipped"] and min(numbers) >= 0 and 256 < max(numbers) <= 1000
    assert jobs.train("vlm", tmp_path / "run", tmp_path / "boxes")[-1]["source/boxes/samples"] == 32
