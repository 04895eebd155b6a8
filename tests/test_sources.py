import gzip
import json
import os
import tarfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import fsspec
import pyarrow as pa
import pytest
import torch
import webdataset
from torchvision.transforms import v2

from data import DataError, make_loader
from data.settings import DataConfig, Limits, SourceConfig
from data.sources import annotations, open_sources
from data.sources.cache import Cache
from tests.support import files


def samples_of(path, role="train", limits=None, **settings):
    return list(open_sources([SourceConfig(str(path), **settings)], role, DataConfig(limits=limits or Limits()))[0])


def column(loader, name="keys"):
    return [value for batch in loader for value in batch[name]]


@pytest.mark.parametrize(
    "path",
    [
        "shards",
        "wds://{}/shards",
        "shards/*.tar",
        "shards/{0..2}.tar",
        "datasets://{}/shards",
        "datasets://{}/parquet",
        "parquet",
        "table.arrow",
        "file://{}/table.arrow",
    ],
)
def test_every_spelling_of_a_source_gives_the_same_samples(corpus, path):
    loader = make_loader(
        path.replace("{}", str(corpus)) if "{}" in path else f"{corpus}/{path}",
        v2.Compose([v2.Resize((8, 8)), v2.ToImage()]),
        32,
    )
    assert [tuple(batch["images"].shape) for batch in loader] == [(32, 3, 8, 8), (32, 3, 8, 8), (11, 3, 8, 8)]
    assert list(zip(column(loader), column(loader, "captions"), strict=True)) == [
        (key, m["txt"].decode()) for key, m in files.captioned(75)
    ]


def test_any_fsspec_file_system_works(corpus):
    fsspec.filesystem("memory").put(str(corpus / "shards"), "/bucket/shards", recursive=True)
    assert len(samples_of("memory://bucket/shards/*.tar")) == len(samples_of("wds://memory://bucket/shards")) == 75


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_hand_made_tars_read_like_clean_ones(tmp_path, kind):
    long, picture = "d" * 90 + "/" + "é" * 30, files.jpeg(0)
    members = [
        ("./a/._x", {"JPG": b"mac"}),
        ("./a/x", {"JPG": picture}),
        ("./a/._x", {"TXT": b"mac"}),
        ("./a/x", {"TXT": b"\xef\xbb\xbfone\r\n"}),
    ]
    members += [
        (long, {"png": picture, "txt": b"", "json": b'{"Caption": "two"}', "cls": b"7\n"}),
        ("__MACOSX/y", {"jpg": b"mac"}),
    ]
    loader = make_loader(str(files.write_tar(tmp_path / "hand.tar", members, format=kind)))
    assert [column(loader, name) for name in ("keys", "captions", "labels")] == [
        ["a/x", long],
        ["one", "two"],
        [None, 7],
    ]


def test_a_tar_whose_pairs_lie_apart_is_refused(tmp_path):
    files.write_tar(tmp_path / "apart.tar", [("a", {"jpg": b"1"}), ("b", {"jpg": b"2"}), ("a", {"txt": b"3"})])
    with pytest.raises(DataError, match=r"apart\.tar.*--sort=name"):
        samples_of(tmp_path / "apart.tar")


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("cut", ["at a member", "in a header", "in the data", "in the gzip"])
def test_a_truncated_tar_is_reported_and_keeps_its_whole_samples(tmp_path, caplog, cut, sequential):
    whole = files.write_tar(tmp_path / "whole.tar", files.captioned(40))
    with tarfile.open(whole) as archive:
        member = archive.getmember("s0030.txt")
    ends = {"at a member": member.offset, "in a header": member.offset + 100, "in the data": member.offset_data + 2}
    (tmp_path / "cut.tar").write_bytes(
        whole.read_bytes()[: ends[cut]] if cut in ends else gzip.compress(whole.read_bytes())[:-3000]
    )
    keys = column(make_loader(str(tmp_path / "cut.tar"), sequential=sequential))
    assert keys == [f"s{index:04d}" for index in range(30 if cut in ends else max(1, len(keys)))]
    assert "cut.tar: truncated_shard" in caplog.text


def test_bad_files_are_each_reported_by_name(tmp_path, caplog):
    (tmp_path / "good.jpg").write_bytes(files.jpeg(0))
    (tmp_path / "torn.jpg").write_bytes(files.jpeg(0, (200, 200))[:1000])
    path = files.write_jsonl(
        tmp_path / "rows.jsonl",
        [{"image": name} for name in ("good.jpg", "torn.jpg", "gone.jpg", "http://127.0.0.1:9/x.jpg")],
    )
    path.write_text(path.read_text() + '{"image": oops}\n')
    assert len(column(make_loader(str(path)))) == 1
    for expected in (
        "bad_image: cannot decode",
        "torn.jpg",
        "missing_file",
        "gone.jpg",
        "url_not_allowed",
        "rows.jsonl line 5: invalid_json",
    ):
        assert expected in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a": oops}\n]', "line 3"),
        ('[{"a": 1}, {"a"', "line 1"),
        ('[{"a": 1}', "line 1"),
        ("[]\n[]", "more follows"),
    ],
)
def test_an_invalid_json_list_names_the_file_and_line(tmp_path, text, message):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(DataError, match=rf"rows\.json is not valid JSON.*{message}"):
        samples_of(tmp_path / "rows.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("layout", ["lines", "list", "indented list", "indented objects"])
def test_json_as_people_save_it(tmp_path, monkeypatch, encoding, newline, layout):
    monkeypatch.setattr(annotations, "_CHUNK", 37)
    rows = [{"id": index, "caption": f'猫 "{index}" ]}}, \\ \u2028é', "ok": True} for index in range(9)]
    dumps = [json.dumps(row, ensure_ascii=False, indent=1 if "indented" in layout else None) for row in rows]
    text = "[" + ",\n".join(dumps) + "]" if "list" in layout else "\n" + "\n\n".join(dumps)
    (tmp_path / "rows.json").write_bytes((text + "\n").replace("\n", newline).encode(encoding))
    assert [sample.fields for sample in samples_of(tmp_path / "rows.json")] == rows


def test_limits_are_refused_by_name(tmp_path):
    path = files.write_jsonl(tmp_path / "rows.jsonl", [{"caption": "x" * 500}, {"caption": "y"}])
    big, small = samples_of(path, limits=Limits(row_bytes=100))
    assert "data.limits.row_bytes" in str(big.error) and small.captions() == ["y"]
    path = files.write_tar(tmp_path / "a.tar", [("a", {"jpg": bytes(900)}), ("b", {"txt": b"y"})])
    big, small = samples_of(path, limits=Limits(member_bytes=100))
    assert "data.limits.member_bytes" in str(big.error) and small.captions() == ["y"]


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"options": pa.ipc.IpcWriteOptions(compression="lz4")}])
@pytest.mark.parametrize("layout", ["large", "struct"])
def test_arrow_variants(tmp_path, options, layout):
    pictures, captions = [files.jpeg(index) for index in range(20)], [f"text {index}" for index in range(20)]
    columns = {
        "large": {
            "image": pa.array(pictures, pa.large_binary()),
            "caption": pa.array([[c] for c in captions], pa.large_list(pa.large_string())),
        },
        "struct": {"Image": [{"bytes": picture, "path": None} for picture in pictures], "Caption": captions},
    }
    loader = make_loader(
        str(files.write_arrow(tmp_path / "a.arrow", pa.table(columns[layout] | {"label": range(20)}), **options))
    )
    assert column(loader, "captions") == captions and column(loader, "labels") == list(range(20))


def test_arrow_is_mapped_not_copied(tmp_path):
    files.write_arrow(tmp_path / "a.arrow", pa.table({"image": [bytes(100_000)] * 200}))
    before = pa.total_allocated_bytes()
    source = open_sources([SourceConfig(str(tmp_path / "a.arrow"))], "train", DataConfig())[0]
    assert len(source.get(150).fields["image"]) == 100_000 and source.seekable
    assert pa.total_allocated_bytes() - before < 100_000


def test_a_folder_of_splits_gives_each_role_its_own(tmp_path):
    for split, count in (("train", 5), ("val", 2)):
        files.write_arrow(tmp_path / "arrow" / f"synthtext_{split}.arrow", files.captioned(count))
        files.write_parquet(
            tmp_path / "hub" / "data" / f"{split.replace('val', 'validation')}-00000.parquet", files.captioned(count)
        )
    for path in (tmp_path / "arrow", f"datasets://{tmp_path}/hub"):
        assert [len(samples_of(path)), len(samples_of(path, "val")), len(samples_of(path, split="val"))] == [5, 2, 2]
        with pytest.raises(DataError, match="its splits are train, val"):
            samples_of(path, split="test")


def test_an_image_folder_gives_labels_and_captions_and_is_never_written_to(tmp_path):
    for name in ("cat/1.JPG", "cat/2.v1.png", "dog/1.jpg", "dog/._1.jpg", ".trash/9.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(files.jpeg(0))
    (tmp_path / "cat/2.v1.txt").write_bytes("un chat\r\n".encode("utf-16"))
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    before = sorted(os.walk(tmp_path))
    (batch,) = make_loader(str(tmp_path))
    assert (batch["keys"], batch["labels"], batch["captions"]) == (
        ["cat/1.JPG", "cat/2.v1.png", "dog/1.jpg"],
        ["cat", "cat", "dog"],
        ["", "un chat", ""],
    )
    assert batch["images"].dtype == torch.uint8 and sorted(os.walk(tmp_path)) == before
    assert column(make_loader(str(tmp_path), skip=1, take=1)) == ["cat/2.v1.png"]


@pytest.mark.parametrize("sidecar", ["sizes.json", "shards.json", "0_stats.json"])
def test_counts_come_from_sidecars_and_a_stale_one_loses_nothing(tmp_path, sidecar):
    files.write_tar(tmp_path / "0.tar", files.captioned(9))
    (tmp_path / sidecar).write_text(json.dumps({"0.tar": 7, "format": 1, "counts": {"0.tar": 7}, "successes": 7}))
    source = open_sources([SourceConfig(str(tmp_path), sequential=True)], "train", DataConfig())[0]
    assert source.size == 7 and len(list(source)) == 9


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.tar", "does not exist"),
        ("gone", "does not exist"),
        ("*.tar", "matches no"),
        ("", "holds no images"),
        ("notes.csv", "tools.prepare"),
        ("junk.arrow/x.arrow", "not a whole Arrow"),
    ],
)
def test_a_path_with_nothing_to_read_says_so(tmp_path, path, message):
    (tmp_path / "notes.csv").touch()
    if "junk" in path:
        (tmp_path / "junk.arrow").mkdir()
        (tmp_path / path).write_text("not arrow at all")
    with pytest.raises(DataError, match=message):
        make_loader(str(tmp_path / path))


def test_a_wrong_field_lists_the_fields(corpus):
    with pytest.raises(DataError, match="no 'photo' field; the fields are image, caption, image_id"):
        make_loader(str(corpus / "table.arrow"), image_field="photo")


def test_a_path_never_reaches_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write_tar(tmp_path / "$(touch ran); x.tar", files.captioned(2))
    assert len(samples_of("$(touch ran); x.tar")) == 2
    with pytest.raises(DataError, match="does not exist"):
        samples_of("wds://pipe:touch ran.tar")
    assert not list(tmp_path.glob("ran*"))


def _build_slowly(folder):
    def build(target):
        with open(f"{folder}/builds", "a") as file:
            file.write("x")
        target.write_bytes(os.urandom(20_000_000))

    return Cache(folder).entry("test", 1, build).stat().st_size


def test_one_process_builds_an_index_while_the_others_wait(tmp_path):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        assert set(pool.map(_build_slowly, [str(tmp_path)] * 4)) == {20_000_000}
    assert (tmp_path / "builds").read_text() == "x"


def test_real_shards_match_the_webdataset_reader(real_data):
    paths = sorted((real_data / "shards").glob("*/*"))
    assert len(paths) == 4
    for path in paths:
        theirs = [
            (s["__key__"], {k: v for k, v in s.items() if not k.startswith("__")})
            for s in webdataset.WebDataset(str(path), shardshuffle=False)
        ]
        assert [(sample.key, sample.fields) for sample in samples_of(path)] == theirs
        assert len(column(make_loader(str(path)))) == len(theirs)


def test_joined_tars_are_read_whole_and_zeros_and_links_are_reported(tmp_path):
    first, second = (files.write_tar(tmp_path / f"{name}.tar", files.captioned(3, name)).read_bytes() for name in "ab")
    (tmp_path / "joined.tar").write_bytes(first + second)
    assert [sample.captions() != [] for sample in samples_of(tmp_path / "joined.tar")] == [True] * 6
    (tmp_path / "zeros.tar").write_bytes(first + bytes(2_000_000))
    assert samples_of(tmp_path / "zeros.tar")[-1].error.reason == "truncated_shard"
    (tmp_path / "x.jpg").symlink_to("elsewhere.jpg")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        archive.add(tmp_path / "x.jpg", "x.jpg")
    assert "is a link" in str(samples_of(tmp_path / "link.tar")[0].error)


def test_the_last_split_word_of_a_name_counts(tmp_path, caplog):
    for name, count in (("pre_train_val", 1), ("dev_train", 2), ("other", 4)):
        files.write_arrow(tmp_path / f"{name}.arrow", files.captioned(count))
    assert (len(samples_of(tmp_path)), len(samples_of(tmp_path, "val"))) == (2, 1) and "other.arrow" in caplog.text
    (tmp_path / "preview.png").touch()
    with pytest.raises(DataError, match="write arrow:// or folder://"):
        samples_of(tmp_path)


def test_rows_about_one_stored_picture_share_a_holdout_key_and_a_bad_value_spoils_one_row(tmp_path):
    text = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    files.write_arrow(
        tmp_path / "a.arrow", pa.table({"id": [1, 2, 3], "image": [{"bytes": b"same"}] * 3, "caption": text})
    )
    first, second, third = samples_of(tmp_path / "a.arrow")
    assert first.media_key() == second.media_key() and third.error.reason == "bad_row"
