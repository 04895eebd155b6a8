"""Each score against values worked from its definition."""

import json

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from models import ModelError
from models.vlm.predictions import boxes_in_pixels
from models.vlm.scores import CORPUS_SCORES, score, split_reasoning
from models.vlm.scores.captions import split_words

OPTIONS = {"A": "red", "B": "dark red", "C": "a blue ball", "D": "vitamin C"}


def boxes(*entries):
    return json.dumps([{"bbox_2d": box, "label": label} for label, box in entries])


@pytest.mark.parametrize(("matches", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_each_of_ten_answers_out(matches, expected):
    assert score("vqa_accuracy", "Two.", ["2"] * matches + ["3"] * (10 - matches)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "prediction", "references", "expected"),
    [
        ("exact_match", "A  cat.", ["x", "a cat"], 1),
        ("exact_match", "a dog", ["a dog too"], 0),
        ("vqa_accuracy", "The dog's bowl!", ["dogs bowl"] * 10, 1),
        ("vqa_accuracy", "none", ["0"] * 10, 1),
        ("vqa_accuracy", "1,000", ["1000"] * 10, 1),
        ("vqa_accuracy", "2.5", ["25"] * 10, 0),
        ("vqa_accuracy", "Yes", ["yes"], 1),
        ("anls", "Kitten", ["x", "sitting"], 1 - 3 / 7),
        ("anls", "abcd", ["abxy"], 0.5),
        ("anls", "abcde", ["abxyz"], 0),
        ("anls", "", [""], 1),
        ("relaxed_accuracy", "105", ["100"], 1),
        ("relaxed_accuracy", "1.05", ["1"], 1),
        ("relaxed_accuracy", "105.1", ["100"], 0),
        ("relaxed_accuracy", "-96", ["-100"], 1),
        ("relaxed_accuracy", "42%", ["0.41"], 1),
        ("relaxed_accuracy", "42%", ["42"], 0),
        ("relaxed_accuracy", "0.0", ["0"], 1),
        ("relaxed_accuracy", "0.01", ["0"], 0),
        ("relaxed_accuracy", "PARIS", ["7", "Paris"], 1),
        ("choice_accuracy", "I think it is (B).", ["B"], 1),
        ("choice_accuracy", "A or B", ["B"], 0),
        ("json_valid", '```json\n{"a": 1}\n```', [], 1),
        ("json_valid", '{"a": 1', [], 0),
        ("json_valid", '{"a": NaN}', [], 0),
        pytest.param("json_valid", "[" * 100_000, [], 0, id="endless-brackets"),
        ("json_match", '{"b": {"c": [1, 5]}, "a": 1.0}', ['{"a": 1, "b": {"c": [1, 2]}, "d": null}'], 2 / 4),
        ("json_match", '{"a": true}', ['{"a": 1}'], 0),
        ("json_match", '{"a": []}', ['{"a": 2}', '{"a": []}'], 1),
        ("json_match", "a: 1", ['{"a": 1}'], 0),
    ],
)
def test_worked_values(name, prediction, references, expected):
    assert score(name, prediction, references) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "letter"),
    [
        ("b", "B"),
        ("**C**", "C"),
        ("The answer is A.", "A"),
        ("A is right", "A"),
        ("A blue ball, I think", "C"),
        ("It is dark red.", "B"),
        ("Vitamin C", "D"),
        ("D. vitamin C", "D"),
        ("red, or a blue ball", None),
        ("E", None),
    ],
)
def test_a_choice_is_its_one_letter_or_else_its_text(prediction, letter):
    for references in ({key: [key] for key in OPTIONS}, {key: [text] for key, text in OPTIONS.items()}):
        right = [key for key in OPTIONS if score("choice_accuracy", prediction, references[key], OPTIONS)]
        assert right == ([letter] if letter else [])


def test_box_scores():
    dog, cat = ("dog", [0, 0, 100, 100]), ("cat", [200, 200, 300, 300])
    half, less = ("dog", [0, 0, 100, 50]), ("dog", [0, 0, 100, 49])
    assert [score("box_accuracy", boxes(guess), [boxes(dog)]) for guess in (half, less)] == [1, 0]
    assert score("box_accuracy", boxes(cat, dog), [boxes(dog)]) == 0  # a second guess does not count
    assert score("box_accuracy", boxes(cat), [boxes(dog, cat)]) == 0.5
    assert score("box_f1", boxes(dog, half, cat), [boxes(dog, cat)]) == pytest.approx(2 * (2 / 3) / (2 / 3 + 1))
    assert score("box_f1", boxes(("cat", dog[1])), [boxes(dog)]) == 0
    assert score("box_f1", boxes(dog, cat)[:-12], [boxes(dog, cat)]) == pytest.approx(2 / 3)  # cut off
    for name in ("box_accuracy", "box_f1"):
        assert [score(name, guess, ["[]"]) for guess in ("[]", "```json\n[]\n```", boxes(dog), "x y")] == [1, 1, 0, 0]
        tokens = "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(0,0),(100,90)<|box_end|>"
        assert score(name, tokens, ["[]", boxes(dog)]) == 1


def test_a_reference_that_a_score_cannot_read_is_refused():
    with pytest.raises(ModelError, match="only points"):
        score("box_f1", "[]", ['[{"point_2d": [1, 2]}]'])
    with pytest.raises(ModelError, match="references that are JSON"):
        score("json_match", "{}", ["a cat"])


def test_predicted_boxes_go_back_to_the_original_pixels():
    text = '[{"bbox_2d": [250, 500, 750, 1000], "label": "dog"}, {"point_2d": [100, 100]}]'
    assert boxes_in_pixels(text, [(1000, 1000, 640, 480)]) == [
        {"label": "dog", "box": [160, 240, 480, 480]},
        {"label": None, "point": [64, 48]},
    ]


def test_reasoning_is_split_from_the_answer():
    assert split_reasoning("<think>\nred?\n</think>\n\nblue") == ("red?", "blue")
    assert split_reasoning("<think>\nred, or") == ("red, or", "")
    assert split_reasoning(" blue ") == ("", "blue")


def test_caption_scores_equal_pycocoevalcap(corpus):
    rows = [json.loads(line) for name in ("text", "media") for line in (corpus / f"{name}.jsonl").open()]
    captions = [row["QA"][0]["a"] for row in rows]
    references = [captions[index : index + 3] for index in range(0, 36, 3)]
    predictions = [f"{texts[0].title()}, {texts[1][:9]}." for texts in references]
    truth = {i: [" ".join(split_words(text)) for text in texts] for i, texts in enumerate(references)}
    guess = {i: [" ".join(split_words(text))] for i, text in enumerate(predictions)}
    expected = {
        "bleu4": Bleu(4).compute_score(truth, guess, verbose=0)[0][3],
        "cider": Cider().compute_score(truth, guess)[0],
        "rouge_l": Rouge().compute_score(truth, guess)[0],
    }
    found = {name: function(predictions, references) for name, function in CORPUS_SCORES.items()}
    found["rouge_l"] = sum(score("rouge_l", *pair) for pair in zip(predictions, references, strict=True)) / 12
    assert min(expected.values()) > 0.1 and found == pytest.approx(expected, abs=1e-6)
