"""Every field of a row is used, listed as unused, or named in a refusal."""

import contextlib
import itertools
import json
import random

import pytest

from data import BadSample, DataError, Recipe, Stream
from data.recipes.vlm.dialects import read_conversation
from data.recipes.vlm.settings import VLMSource
from tests.support import files, jobs
from tests.support.rows import ANSWERED, ASKED, CHAT, sample_of
from tests.support.vlm import recipe_for
from tests.test_layouts import PICTURE, PREFERENCE_ROWS, TOOL_ROWS, asked

VALID_ROWS = [
    PICTURE | {"id": 1, "caption": ["a red card", "a card"]},
    {"video": "v.mp4", "captions": [{"idx": "1", "content": "dark"}, {"idx": "-1", "content": "it brightens"}]},
    {
        "video": "v.mp4",
        "start": 1,
        "end": 2,
        "QA": [{"i": "Look.", "q": "When?", "a": "now"}, {"q": "Why?", "a": "so"}],
    },
    {"images": ["a.jpg", "b.jpg"], "texts": [{"user": "Same?", "assistant": "no"}]},
    PICTURE | {"system": "Be brief.", "conversations": [{"from": "human", "value": "<image>\nHi"}, ANSWERED]},
    PICTURE | {"messages": [ASKED, ANSWERED | {"loss": False}, ASKED, ANSWERED | {"reasoning_content": "Warm."}]},
    PICTURE | {"messages": [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED], "label": True},
    PICTURE | asked({"type": "image"}, {"type": "text", "text": "Colour?"}),
    asked({"type": "image_url", "image_url": {"url": "a.jpg"}}, {"type": "text", "value": "Colour?"}),
    asked({"type": "video", "video": ["a.jpg", "b.jpg"], "sample_fps": 4}, {"type": "text", "text": "When?"}),
    {"image": {"bytes": files.jpeg(0), "path": "a.jpg"}, "question": "Colour?", "answers": [{"answer": "red"}]},
    PICTURE | {"hint": "Look.", "question": "Colour?", "A": "blue", "B": "red", "C": "grey", "answer": "B"},
    PICTURE | {"question": "Colour?", "choices": ["blue", "red"], "answer": 1},
    {"instruction": "Add.", "input": "1 and 2", "output": "3", "history": [["Hi", "Hello"]], "system": "Be brief."},
    PICTURE | {"prompt": [ASKED], "completion": [ANSWERED]},
    PICTURE
    | {
        "messages": [ASKED | {"content": "Find <ref-object>"}, ANSWERED | {"content": "<bbox>"}],
        "objects": {"ref": ["it"], "bbox": [[0, 0, 1, 1]], "bbox_type": "norm1"},
    },
    *TOOL_ROWS,
    *(PICTURE | row for row in PREFERENCE_ROWS),
]
# New names are made from these, so that many are near a name that some reader knows.
WORDS = ["image", "answer", "loss", "text", "role", "tool", "path", "label", "question", "type", "value", "note", "id"]
VALUES = [
    0,
    1,
    0.5,
    True,
    False,
    "",
    "some words",
    "Why?",
    "b.jpg",
    "b.wav",
    ["x", "y"],
    [[]],
    {"a": 1},
    [ASKED],
    b"\xff",
]


def mappings(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings(item)


def unshared(value):
    """Unlike a deep copy, it makes two turns of one that occurs twice."""
    if isinstance(value, dict):
        return {name: unshared(item) for name, item in value.items()}
    return [unshared(item) for item in value] if isinstance(value, list) else value


def changed(row, rng, name):
    """A copy in which one field at any depth has the new name, or is new."""
    row = unshared(row)
    fields = rng.choice(list(mappings(row)))
    if fields and rng.random() < 0.5:
        old = rng.choice(list(fields))
        renamed = {name if key == old else key: value for key, value in fields.items()}
        fields.clear()
        fields.update(renamed)
    else:
        fields[name] = unshared(rng.choice(VALUES))
    return row


def outcome(row, in_shard):
    """The conversation or None, and all that the user is told about the row."""
    if in_shard:
        with contextlib.suppress(TypeError):  # JSON holds no bytes
            row = {"json": json.dumps(row).encode()}
    sample = sample_of(row)
    try:
        conversation = read_conversation(sample)
    except (BadSample, DataError) as refusal:
        return None, f"{refusal} {sample.unused_fields()}"
    conversation.layout, conversation.independent = "", False
    return conversation, f"{sample.unused_fields()} {sample.roles.get('image')}"  # a new picture is loaded


@pytest.mark.parametrize("seed", range(len(VALID_ROWS)))
def test_a_renamed_or_added_field_leaves_the_sample_as_it_was_or_is_reported(seed):
    row, rng = VALID_ROWS[seed], random.Random(seed)
    expected, _ = outcome(row, in_shard=False)
    assert expected is not None
    same = 0
    for _ in range(120):
        name = rng.choice(["zq", f"zq_{rng.choice(WORDS)}", f"{rng.choice(WORDS)}Zq", f"{rng.choice(WORDS)}_zq"])
        other = changed(row, rng, name)
        found, told = outcome(other, in_shard=rng.random() < 0.3)
        same += found == expected
        # A tool's schema and a call's arguments are passed on whole, so there the new name is part of the sample.
        passed_on = str(found and (found.tools, [turn.tool_calls for turn in found.turns]))
        assert found == expected or name.lower() in (told + passed_on).lower(), other
    assert 0 < same < 120


@pytest.mark.parametrize("seed", range(len(VALID_ROWS)))
def test_no_value_in_any_field_crashes_a_reader(seed):
    rng, refused = random.Random(seed), 0
    known = sorted({name for row in VALID_ROWS for fields in mappings(row) for name in fields})
    for _ in range(120):
        row = changed(changed(VALID_ROWS[seed], rng, rng.choice(known)), rng, rng.choice(known))
        refused += outcome(row, in_shard=rng.random() < 0.3)[0] is None
        try:
            assert sample_of(row).media_keys()
        except BadSample:
            continue
    assert 0 < refused < 120


def test_one_picture_has_one_identity_however_its_path_is_spelled(tmp_path):
    spellings = ["a.jpg", "./a.jpg", "x/../a.jpg", ".\\a.jpg", str(tmp_path / "a.jpg")]
    rows = [CHAT | {"image": path} for path in spellings] + [asked({"type": "image", "image": "./a.jpg"})]
    assert [sample_of(row, tmp_path).media_keys() for row in rows] == [["a.jpg"]] * 6
    assert sample_of(CHAT | {"images": ["a.jpg", "b.jpg"]}).media_keys() == ["a.jpg", "b.jpg"]


@pytest.fixture
def source(corpus, tmp_path):
    """Three questions about a picture and one without, with a field of their own at two depths."""
    about = {"Photo": str(corpus / "picture.jpg"), "question": "Colour?", "answer": "red", "rating": 5}
    return files.write_jsonl(
        tmp_path / "rows.jsonl", [about] * 3 + [{"messages": [ASKED | {"mood": "calm"}, ANSWERED]}]
    )


def stream_of(parts, source, **settings):
    recipe = recipe_for(parts.qwen("qwen3_vl"))[0]
    config = type(recipe.config)(train=[VLMSource(str(source), **settings)], num_workers=0)
    return Stream(config, recipe, seed=0, batch_size=1)


def test_start_up_gives_one_line_a_source(parts, source):
    [line] = [line for line in stream_of(parts, source).describe(4).splitlines() if "layout" in line]
    for part in ("question and answer (75%)", "conversation (25%)", "image from Photo", "media in 75% of 4 rows"):
        assert part in line
    assert set(line.partition("unused fields: ")[2].split(", ")) == {"rating", "messages.mood"}
    assert "unused fields: none" in stream_of(parts, source, ignore_fields=["rating", "*.mood"]).describe(4)


@pytest.mark.parametrize("task", ["vlm", "tokenizer", "mlm"])
def test_each_script_prints_the_line_when_it_starts(corpus, tmp_path, caplog, task):
    rows = [{"img_path": str(corpus / "picture.jpg"), "caption": "a red circle", "licence": "CC0"}] * 8
    jobs.train(task, tmp_path / "run", files.write_jsonl(tmp_path / "rows.jsonl", rows), "train.steps=1")
    [line] = [line for line in caplog.text.splitlines() if "unused fields" in line]
    assert "image from img_path" in line and "media in 100% of 8 rows" in line
    assert line.endswith("unused fields: caption, licence" if task == "tokenizer" else "unused fields: licence")


@pytest.mark.parametrize("role", ["image", "video", "text", "label", "conversation", "question", "answer"])
def test_a_configured_field_that_is_in_no_row_is_an_error_that_lists_the_fields(parts, source, role):
    with pytest.raises(DataError, match=rf"no 'imgae' field; the fields are .*Photo.* {role}_field"):
        stream_of(parts, source, **{f"{role}_field": "imgae"})


def test_a_configured_field_may_be_rare_and_gets_a_warning_if_it_has_no_effect(parts, corpus, tmp_path, caplog):
    rows = [CHAT | {"kind": "x"}] * 2000 + [CHAT | {"rare": str(corpus / "picture.jpg")}]
    stream = stream_of(parts, files.write_jsonl(tmp_path / "rows.jsonl", rows), image_field="rare", label_field="kind")
    assert "image from rare" in stream.describe(1)
    assert "label_field has no effect" in caplog.text and "image_field has" not in caplog.text


def test_the_fields_that_a_fork_s_recipe_reads_itself_count_as_used(parts, source):
    class Ratings(Recipe):
        def examples(self, sample, rng, train):
            return [{"rating": sample.fields.get("rating"), "answer": sample.row.get("answer")}]

    stream = Stream(stream_of(parts, source).config, Ratings(), seed=0, batch_size=1)
    assert set(stream.findings[stream.train[0]].unused_fields) == {"Photo", "question", "messages"}


def test_a_file_with_half_its_answers_marked_as_bad_trains_on_the_others(parts, tmp_path):
    rows = [CHAT | {"id": number, "label": number % 2 == 0} for number in range(160)]
    stream = stream_of(parts, files.write_jsonl(tmp_path / "rows.jsonl", rows))
    keys = [int(key) for batch in itertools.islice(stream.batches(), 160) for key in batch["keys"]]
    assert len(keys) == 160 and {key % 2 for key in keys} == {0}
    assert stream.tallies()["skipped/marked_bad"] > 100
