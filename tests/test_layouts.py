"""Each layout of a row gives the conversation that its author meant, or is refused by the name of a field."""

import base64
import json

import pytest

from data import BadSample, DataError
from data.recipes.vlm.dialects import read_conversation
from tests.support import files
from tests.support.rows import ANSWERED, ASKED, CHAT, read, said, sample_of, spelled

PICTURE = {"image": "a.jpg"}
JPEG = files.jpeg(0)
BASE64 = base64.b64encode(JPEG).decode()
ONE_PICTURE = "user: [a.jpg]Colour? | assistant: red"


def asked(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWERED]}


def asked_in_text(question, answer="red"):
    return {"messages": [ASKED | {"content": question}, ANSWERED | {"content": answer}]}


@pytest.mark.parametrize(
    "row",
    [
        {"images": ["a.jpg"], "texts": [{"user": "Colour?", "assistant": "red", "source": "x"}], "ratings": [5]},
        {"images": ["a.jpg"], "texts": {"user": ["Colour?"], "assistant": ["red"]}},
        {"images": ["a.jpg"], "instruction": "<image>Colour?", "input": "", "output": "red"},
        PICTURE | {"question": "Colour?", "answer": "red"},
        PICTURE | {"Question Text": "Colour?", "groundTruth": "red", "caption": "a card"},
        PICTURE | {"question": "Colour?", "answers": ["blue", "red", "red"]},
        PICTURE | {"question": "Colour?", "answers": "['red', 'red', 'blue']"},
        PICTURE | {"question": "Colour?", "answers": [{"answer": "red", "answer_id": 1}]},
        PICTURE | {"question.txt": b"Colour?", "answer.txt": b"red"},
        PICTURE | {"chat.json": json.dumps([ASKED, ANSWERED], indent=1).encode()},
        PICTURE | {"ques": "Colour?", "ans": "red"},
        PICTURE | {"query": "Colour?", "label": ["red"]},
        PICTURE | {"text": "Colour?", "answer": "red"},
        PICTURE | {"prefix": "Colour?", "suffix": "red"},
        PICTURE | {"prompt": "Colour?", "completion": "red"},
        PICTURE | {"prompt": [ASKED], "completion": [ANSWERED]},
        PICTURE | {"prompt": [ASKED], "completion": "red"},
        PICTURE | {"messages": [ASKED], "response": "red"},
        PICTURE | {"dialogue": [ASKED, ANSWERED]},
        PICTURE | {"messages": json.dumps([ASKED, ANSWERED])},
        PICTURE | asked({"type": "image"}, {"type": "text", "content": "Colour?"}),
        PICTURE
        | asked({"type": "image", "text": None, "index": 0}, {"type": "text", "text": "Colour?", "index": None}),
        asked({"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "Colour?"}),
        asked({"type": "input_image", "image_url": "a.jpg"}, {"type": "input_text", "text": "Colour?"}),
        asked({"fileData": {"mimeType": "image/jpeg", "fileUri": "a.jpg"}}, {"text": "Colour?"}),
        {"messages": [ASKED | {"images": ["a.jpg"]}, ANSWERED]},
        asked_in_text("<img>a.jpg</img>\nColour?"),
        asked_in_text('<img src="a.jpg" width="9">Colour?'),
        asked_in_text("![a card](a.jpg)\nColour?"),
        *(CHAT | {name: "a.jpg"} for name in ("image_path", "file_name", "image_url", "imgPath", "Bild", "media")),
        CHAT | {"image_list": '["a.jpg"]'},
        CHAT | {"file_name": "a.jpg", "url": "https://example.org/1.jpg"},
    ],
)
def test_every_spelling_of_one_picture_question_and_answer(row):
    assert said(row) == ONE_PICTURE


@pytest.mark.parametrize(
    ("row", "source"),
    [
        (PICTURE | {"question": "Colour?", "answer": "red"}, {"text_field": "answer"}),
        (PICTURE | {"Frage": "Colour?", "Antwort": "red"}, {"question_field": "Frage", "answer_field": "antwort"}),
        (PICTURE | {"qa": {"x": "Colour?", "y": "red"}}, {"question_field": "qa.x", "answer_field": "qa.y"}),
        (CHAT | {"meta": {"img": "a.jpg"}}, {"image_field": "meta.img"}),
        (CHAT | PICTURE | {"mask": "b.png", "label": False}, {"ignore_fields": ["mask", "label"]}),
    ],
)
def test_a_source_can_name_its_fields(row, source):
    assert said(row, **source) == ONE_PICTURE


@pytest.mark.parametrize("value", [JPEG, BASE64, f"data:image/jpeg;base64,{BASE64}", {"bytes": JPEG, "path": "x.jpg"}])
def test_a_picture_that_the_row_holds_is_found_under_any_name(value):
    assert said(CHAT | {"blob": value}) == "user: [held image]Colour? | assistant: red"


def test_several_pictures_keep_their_order():
    numbered = {f"image_{number}": f"{number}.jpg" for number in (10, 2, 1)}
    assert said(CHAT | numbered).startswith("user: [1.jpg][2.jpg][10.jpg]")
    members = {name: files.jpeg(seed) for seed, name in enumerate(["right.png", "left.jpg"])}
    turns = read(members | {"json": json.dumps(CHAT).encode()}).turns
    assert [part.value for part in turns[0].parts[:2]] == list(members.values())


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"left": "a.jpg", "right": "b.jpg"}, "left"),
        (PICTURE | {"mask": "b.png"}, "mask"),
        (PICTURE | {"images": ["b.jpg"]}, "images"),
        (PICTURE | {"depth": JPEG}, "depth"),
        ({"meta": {"files": [{"img": "a.jpg"}]}}, "meta.files.img"),
        (PICTURE | {"voice": "a.wav"}, "voice"),
        ({"sound": {"array": [0.0], "sampling_rate": 8000}}, "sound"),
        ({"image_id": 7}, "image_id"),
        ({"video_name": "v_abc"}, "video_name"),
    ],
)
def test_a_medium_that_is_not_loaded_stops_the_source_until_it_is_ignored(fields, name):
    with pytest.raises(DataError, match=rf"the field {name} .*ignore_fields: \[{name}\]"):
        read(CHAT | fields)
    assert said(CHAT | fields, ignore_fields=[name]).endswith("Colour? | assistant: red")


@pytest.mark.parametrize(
    ("fields", "question", "answer", "shown"),
    [
        ({}, "Which tag plays a film?", "Use the <video> element.", "Which tag plays a film?"),
        ({}, "What does the <image> tag do?", "It embeds.", "What does the <image> tag do?"),
        ({}, 'Why is <img src="cat.png"> blank?', "It is missing.", 'Why is <img src="cat.png"> blank?'),
        (PICTURE, "<image>Transcribe.", "See ![fig](<image>) below.", "[a.jpg]Transcribe."),
        (PICTURE, "Which tag embeds this?", "Use the <image> element.", "[a.jpg]Which tag embeds this?"),
    ],
)
def test_a_tag_with_no_medium_left_for_it_stays_text(fields, question, answer, shown):
    assert said(fields | asked_in_text(question, answer)) == f"user: {shown} | assistant: {answer}"


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"choices": ["blue", "red"]}, 1),
        ({"options": "['blue', 'red']"}, "B"),
        ({"choice_list": ["(A) blue", "(B) red"]}, "B"),
        ({"A": "blue", "B": "red", "C": float("nan")}, "B"),
        ({"option_1": "blue", "option_2": "red"}, "B"),
        ({"choices": {"label": ["A", "B"], "text": ["blue", "red"]}}, "B"),
    ],
)
def test_options_are_listed_under_their_question(options, answer):
    found = read({"hint": "Look.", "question": "Colour?", "answer": answer} | options)
    assert spelled(found.turns) == "user: Look.\nColour?\nA. blue\nB. red | assistant: B"
    assert found.choices == {"A": "blue", "B": "red"}


def test_flat_rows_keep_their_history_system_message_numbers_and_references():
    row = {"instruction": "Add.", "input": "1 and -1", "output": 0, "history": [["Hi", "Hello"]], "systemPrompt": "S"}
    assert said(row) == "user: Hi | assistant: Hello | user: Add.\n1 and -1 | assistant: 0"
    assert read(row).system == "S"
    assert read({"question": "How many?", "answers": [2, "two", 2]}).references == ["2", "two", "2"]


def test_a_video_s_own_caption_and_a_class_s_name_are_what_is_trained():
    captions = [{"idx": "1", "content": "a dark frame"}, {"idx": "-1", "content": "it brightens"}]
    assert read({"video_path": "v.mp4", "captions": captions}).captions == ["it brightens"]
    sample = sample_of(PICTURE | {"label": 1}, text_field="label")
    sample.class_names = {"label": ["cat", "dog"]}
    assert spelled(read_conversation(sample).turns) == "user: [a.jpg] | assistant: dog"


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": "Colour?", "caption": "a red card"}, "caption"),
        ({"question_en": "what colour", "caption": "a red card"}, "question_en"),
        ({"Frage": "Welche Farbe?", "caption": "a red card"}, "Frage"),
        ({"vqa": {"question": "what colour", "answer": "red"}, "caption": "a red card"}, "vqa"),
        ({"text": "Colour?", "label": "red"}, "label"),
        ({"question": "Where?", "answer": [4, 4, 30, 20]}, "answer"),
        ({"question": "Which?", "choices": ["x", "y", "z"], "answer": ["A", "C"]}, "answer"),
        ({"question": "Which?", "picks": ["x", "y"], "answer": "B"}, "picks"),
        ({"messages": [ASKED, ANSWERED | {"rationale": "It is warm."}]}, "messages.rationale"),
        ({"messages": [ASKED, ANSWERED, ASKED, ANSWERED], "reasoning": "It is warm."}, "reasoning"),
        ({"messages": [ASKED, ANSWERED | {"actions": [{"name": "f", "arguments": {}}]}]}, "messages.actions"),
        (CHAT | {"video": "v.mp4", "start_time": 1, "end_time": 2}, "start_time"),
        (CHAT | {"video": ["a.jpg", "b.jpg"], "timestamps": [0, 9]}, "timestamps"),
    ],
)
def test_a_row_that_would_be_trained_as_something_else_is_refused_by_a_field_s_name(row, name):
    with pytest.raises(BadSample, match=name):
        read(PICTURE | row)


@pytest.mark.parametrize("fields", [{"sample_fps": 4}, {"fps": "4"}, {"video_fps": 4.0}])
def test_a_list_of_frames_takes_the_rate_beside_it(fields):
    frames = {"video": ["a.jpg", "b.jpg"]} | fields
    for row in (CHAT | frames, asked({"type": "video"} | frames, {"type": "text", "text": "Colour?"})):
        assert read(row).turns[0].parts[0].fps == 4


def twice_asked(flag):
    return {"messages": [ASKED, ANSWERED | {"content": "blue"} | flag, ASKED, ANSWERED]}


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("loss", "train", "trainable", "compute_loss", "label")),
        *({name: 0} for name in ("weight", "loss_weight", "lossMask", "loss_scale")),
        *({name: True} for name in ("masked", "no_loss", "ignore")),
        *({"loss": text} for text in ("false", "0", "off")),
    ],
)
def test_a_flagged_answer_stays_as_context(flag):
    assert said(twice_asked(flag)) == "user: Colour? | context: blue | user: Colour? | assistant: red"


@pytest.mark.parametrize("flag", [{}, {"loss": True}, {"weight": 1}, {"loss": None}, {"masked": False}, {"score": 0}])
def test_any_other_answer_is_trained(flag):
    assert "context" not in said(twice_asked(flag))


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0.5},
        {"loss": "never"},
        {"mask": True},
        {"is_target": False},
        {"context_only": True},
        {"metadata": {"loss": False}},
        {"train_detail": [{"begin_offset": 0, "train": False}]},
    ],
)
def test_a_flag_that_cannot_be_honoured_refuses_its_row(flag):
    [name] = flag
    with pytest.raises(BadSample, match=f"unread_field: messages.{name}"):
        read(twice_asked(flag))
    assert "context" not in said(twice_asked(flag), ignore_fields=[name])


@pytest.mark.parametrize("row", [CHAT, {"prompt": "Colour?", "completion": "red"}])
@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("label", False, True),
        ("label", 0, 1),
        ("label", -1, 1),
        ("label", "undesirable", "desirable"),
        ("kto_tag", "false", "true"),
        ("thumbs_up", False, True),
        ("is_rejected", True, False),
        ("loss", False, True),
    ],
)
def test_a_row_that_is_marked_as_bad_is_skipped(row, name, bad, good):
    with pytest.raises(BadSample, match=f"(marked_bad|not_trained): {name}="):
        read(row | {name: bad})
    assert said(row | {name: good}) == "user: Colour? | assistant: red"


def test_what_a_downloader_notes_about_a_picture_leaves_its_caption_alone():
    notes = {
        "url": "https://example.org/b.jpg",
        "LICENSE": "?",
        "title": "IMG_1.JPG",
        "description": "Why?",
        "weight": 3,
    }
    assert read({"jpg": JPEG, "txt": b"a red card", "json": json.dumps(notes).encode()}).captions == ["a red card"]


def test_a_class_is_not_taken_for_a_flag():
    assert read(PICTURE | {"caption": "a red card", "label": 0}).captions == ["a red card"]
    assert said({"question": "Digit?", "answer": "0", "label": 0}).endswith("assistant: 0")
    assert said({"question": "Weld?", "answer": "A bad one.", "label": "bad"}).endswith("A bad one.")


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASKED, ANSWERED | {name: "Warm."}]} for name in ("reasoning_content", "thinking", "thought")),
        CHAT | {"reasoning": "Warm."},
        {"question": "Colour?", "chain_of_thought": "Warm.", "answer": "red"},
        {"messages": [ASKED, ANSWERED | {"content": [{"type": "reasoning", "value": "Warm."}, {"text": "red"}]}]},
        {"contents": [ASKED, {"role": "model", "parts": [{"text": "Warm.", "thought": True}, {"text": "red"}]}]},
        {"messages": [ASKED, ANSWERED | {"channel": "analysis", "content": "Warm."}, ANSWERED | {"channel": "final"}]},
    ],
)
def test_every_spelling_of_reasoning(row):
    assert said(row) == "user: Colour? | assistant: (Warm.) red"


def test_a_switch_or_a_copy_is_not_more_reasoning():
    assert said(CHAT | {"reasoning": "off"}) == "user: Colour? | assistant: red"
    row = {"question": "Colour?", "reasoning": "Warm.", "response": "<think>Warm.</think>red"}
    assert said(row) == "user: Colour? | assistant: <think>Warm.</think>red"


ZOOM = {"name": "zoom", "parameters": {"type": "object"}}
CALLS = [{"name": "zoom", "arguments": {"by": by}} for by in (2, 3)]
TOOL_ROWS = [
    {
        "tools": [{"type": "function", "function": ZOOM}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [
                    {"id": f"c{by}", "type": "function", "function": {"name": "zoom", "arguments": f'{{"by": {by}}}'}}
                    for by in (2, 3)
                ],
            },
            {"role": "tool", "tool_call_id": "c3", "content": "three"},
            {"role": "tool", "tool_call_id": "c2", "content": "two"},
            ANSWERED,
        ],
    },
    {
        "tools": json.dumps([ZOOM]),
        "conversations": [
            {"from": "human", "value": "Colour?"},
            {"from": "function_call", "value": json.dumps(CALLS)},
            {
                "from": "observation",
                "value": "<tool_response>\ntwo\n</tool_response>\n<tool_response>three</tool_response>",
            },
            {"from": "gpt", "value": "red"},
        ],
    },
    {
        "functions": [ZOOM],
        "messages": [
            ASKED,
            *({"role": "tool_call", "content": json.dumps(call)} for call in CALLS),
            *({"role": "tool_response", "content": text} for text in ("two", "three")),
            ANSWERED,
        ],
    },
    {
        "tools": [{"name": "zoom", "input_schema": ZOOM["parameters"]}],
        "messages": [
            ASKED,
            ANSWERED | {"content": [{"type": "tool_use", "name": "zoom", "input": {"by": by}} for by in (2, 3)]},
            ASKED | {"content": [{"type": "tool_result", "content": text} for text in ("two", "three")]},
            ANSWERED,
        ],
    },
]


@pytest.mark.parametrize("row", TOOL_ROWS)
def test_every_spelling_of_parallel_calls_and_their_results(row):
    calls = "<zoom {'by': 2}><zoom {'by': 3}>"
    assert said(row) == f"user: Colour? | assistant: {calls} | tool: two | tool: three | assistant: red"
    assert read(row).tools == [{"type": "function", "function": ZOOM}]


WRONG = ANSWERED | {"content": "blue"}
PREFERENCE_ROWS = [
    {"conversations": [ASKED], "chosen": {"from": "gpt", "value": "red"}, "rejected": {"from": "gpt", "value": "blue"}},
    CHAT | {"rejected_response": "blue"},
    CHAT | {"rejected_messages": [ASKED, WRONG]},
    {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [WRONG]},
    {"prompt": "Colour?", "chosen": [ASKED, ANSWERED], "rejected": [ASKED, WRONG]},
    {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, WRONG]},
    {"question": "Colour?", "chosen": "red", "rejected": "blue"},
    {"chosen": "\n\nHuman: Colour?\n\nAssistant: red", "rejected": "\n\nHuman: Colour?\n\nAssistant: blue"},
]


@pytest.mark.parametrize("row", PREFERENCE_ROWS)
def test_every_spelling_of_a_preference_pair(row):
    found = read(PICTURE | row)
    assert (spelled(found.turns), spelled(found.rejected), found.prompt_turns) == (ONE_PICTURE, "assistant: blue", 1)


def test_a_pair_without_a_prompt_has_its_common_start_for_one_and_shares_its_pictures():
    assert (
        said({"chosen": "The sky is blue.", "rejected": "The sky is black."}) == "user: The sky is | assistant: blue."
    )
    with pytest.raises(BadSample, match="rejected_images"):
        read(PICTURE | CHAT | {"rejected_response": "blue", "rejected_images": ["b.jpg"]})
