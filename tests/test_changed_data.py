"""The stream notices other data under a run's paths, and knows the same data in another place."""

import os
import re
import shutil

import pytest

from data import DataError, Stream
from data.settings import SourceConfig
from tests.support import files
from tests.support.server import serve
from tests.support.streams import Keys, config_of, keys_of, outline, read, read_epochs

KINDS = ["tar", "tgz", "parquet", "arrow", "jsonl", "folder"]
ROWS = files.captioned(24)


def write(folder, kind, rows=ROWS):
    """The source's path."""
    if kind == "folder":
        folder.mkdir(exist_ok=True)
        for number, (_, members) in enumerate(rows):
            for suffix, content in members.items():
                (folder / f"{number}.{suffix}").write_bytes(content)
        return folder
    if kind == "jsonl":
        lines = [{"id": key, "image": f"{key}.jpg", "caption": members["txt"].decode()} for key, members in rows]
        return files.write_jsonl(folder / "rows.jsonl", lines)
    writer = {"parquet": files.write_parquet, "arrow": files.write_arrow}.get(kind, files.write_tar)
    return writer(folder / f"rows.{kind}", rows)


def accepting(config, state):
    """Does what the refusal says."""
    with pytest.raises(DataError, match="changed since the checkpoint") as refusal:
        read(config, 1, state=state)
    config.accept_changed = re.search(r"accept_changed=\[(.*)\]", str(refusal.value))[1].split(",")
    return config


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["reordered", "one caption"])
def test_other_content_with_the_same_counts_refuses_a_resume(tmp_path, kind, change):
    config = config_of(write(tmp_path / "set", kind))
    state = read(config, 2)[1]
    edited = [*ROWS[:7], (ROWS[7][0], ROWS[7][1] | {"txt": ROWS[7][1]["txt"].upper()}), *ROWS[8:]]
    write(tmp_path / "set", kind, ROWS[::-1] if change == "reordered" else edited)
    with pytest.raises(DataError, match=r"train source .* changed since the checkpoint .*other content"):
        read(config, 1, state=state)


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl"])
def test_a_replaced_remote_file_refuses_a_resume(tmp_path, kind):
    with serve(tmp_path) as server:
        config = config_of(f"datasets://{server.url}/{write(tmp_path, kind).name}", lanes=2)
        state = read(config, 2)[1]
        write(tmp_path, kind, ROWS[::-1])
        with pytest.raises(DataError, match="changed since the checkpoint"):
            read(config, 1, state=state)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_data_resumes_from_a_copy_under_another_name(tmp_path, kind):
    path = write(tmp_path / "set", kind)
    expected, state = read(config_of(path, lanes=2), 12)[0], read(config_of(path, lanes=2), 3)[1]
    shutil.copytree(tmp_path / "set", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "set")
    moved = tmp_path / "moved" / path.name if kind == "jsonl" else f"{tmp_path}/moved/"
    batches = read(config_of(moved, lanes=2), 9, state=state)[0]
    assert outline(batches) == outline(expected[3:]) and batches[0]["sources"] == expected[0]["sources"]


def test_a_missing_validation_file_refuses_a_resume_until_that_is_accepted(tmp_path):
    for name in "ab":
        files.write_tar(tmp_path / "val" / f"{name}.tar", files.captioned(3, name))
    config = config_of(write(tmp_path / "set", "tar"), val=[SourceConfig(str(tmp_path / "val"))])
    expected, state = read(config, 4)[0], read(config, 2)[1]
    (tmp_path / "val/b.tar").unlink()
    with pytest.raises(DataError, match=r"val source val changed .*2 files and 6 samples then, 1 and 3 now"):
        read(config, 1, state=state)
    assert outline(read(accepting(config, state), 2, state=state)[0]) == outline(expected[2:])


def test_accepted_new_captions_keep_the_position_and_a_further_change_is_refused(tmp_path):
    config = config_of(write(tmp_path, "jsonl"), lanes=2)
    first, state = read(config, 4)
    write(tmp_path, "jsonl", [(key, {"txt": b"new"}) for key, _ in ROWS])
    second, state = read(accepting(config, state), 4, state=state)
    assert sorted(keys_of(first + second)) == [key for key, _ in ROWS]
    write(tmp_path, "jsonl", [(key, {"txt": b"newer"}) for key, _ in ROWS])
    assert len(accepting(config, state).accept_changed) == 2


@pytest.mark.parametrize("kind", ["tgz", "jsonl"])
def test_accepted_new_rows_begin_a_whole_pass(tmp_path, kind):
    config = config_of(write(tmp_path, kind), lanes=2, shuffle_block=4)
    state = read(config, 3)[1]
    write(tmp_path, kind, rows := files.captioned(36, "new"))
    assert sorted(keys_of(read(accepting(config, state), 12, state=state)[0])) == [key for key, _ in rows]
    assert len(read_epochs(config, 1, state=state)[0]) == 12 - 3


@pytest.mark.parametrize("kind", ["jsonl", "tar", "parquet"])
def test_a_file_that_is_edited_during_a_run_stops_it(tmp_path, kind):
    batches = Stream(config_of(write(tmp_path, kind), lanes=4), Keys(), seed=0, batch_size=3).batches()
    next(batches)
    write(tmp_path, kind, [("added", {"jpg": os.urandom(20_000), "txt": b"a row in front"}), *ROWS])
    with pytest.raises(DataError, match="changed while the run"):
        for _ in range(16):
            next(batches)


def test_a_held_out_picture_is_never_trained_under_another_spelling_or_beside_another_picture(tmp_path):
    layouts = {
        "plain": lambda n: f"{n}.jpg",
        "dotted": lambda n: f"./sub/../{n}.jpg",
        "pairs": lambda n: [f"{n}.jpg", f"{n + 1}.jpg"],
    }
    sources = []
    for name, image in layouts.items():
        rows = [{"id": f"{n} {n + (name == 'pairs')}", "image": image(n), "caption": "x"} for n in range(100)]
        sources.append(SourceConfig(str(files.write_jsonl(tmp_path / f"{name}.jsonl", rows)), holdout=0.3))
    config = config_of(*sources, lanes=2)
    held_out = " ".join(keys_of(Stream(config, Keys(), seed=0, batch_size=3).validation(8))).split()
    trained = " ".join(keys_of(read_epochs(config, 1)[0])).split()
    assert len(set(held_out)) > 15 and not set(held_out) & set(trained) and len({*held_out, *trained}) >= 100
