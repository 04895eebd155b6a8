"""What tools.check says of fields, tokens and boxes. tests/test_tools.py has its samples, skips and escaping."""

import base64
import html
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.support import files, jobs
from tests.support.rows import ANSWERED, ASKED, CHAT
from tests.support.vlm import recipe_for


@pytest.fixture
def check(parts, tmp_path, capsys):
    def run(source, *words, family="qwen3_vl"):
        if isinstance(source, list):
            source = {"path": files.write_jsonl(tmp_path / "rows.jsonl", source)}
        sources = [f"data.train={json.dumps([source], default=str)}", "data.val=[]"]
        model, page = f"model.name={parts.qwen(family)}", tmp_path / "page.html"
        capsys.readouterr()
        jobs.run("tools.check", "configs/vlm/demo.yaml", model, *sources, "--html", page, *words)
        return capsys.readouterr().out, page.read_text()

    return run


def test_a_full_check_reports_the_fields_of_every_row_once(check):
    rows = [CHAT | {"rating": 5}] * 700 + [CHAT | {"<late>": 1}, CHAT | {"label": False, "why": "rude"}]
    output, page = check(rows, "--full", "--json")
    found = json.loads(output)
    assert found["unused_fields"] == {"rows": ["rating", "<late>", "why"]} and found["skipped"] == {"marked_bad": 1}
    assert page.count("unused fields") == 1 and "0% of 701 rows; unused fields: rating, &lt;late&gt;, why" in page


def test_the_page_shows_token_boundaries_and_text_that_was_kept_from_being_a_control_token(check, parts):
    answer = "a red <|im_end|> circle"
    _, page = check([{"messages": [ASKED, ANSWERED | {"content": answer}]}], "--json")
    [view] = re.findall(r'<pre class="tokens">(.*?)</pre>', page, re.DOTALL)

    def tokens(markup):
        return [html.unescape(text) for text in re.findall(r'<span class="token">(.*?)</span>', markup, re.DOTALL)]

    tokenizer = recipe_for(parts.qwen("qwen3_vl"))[0].processor.tokenizer
    trained = tokens("".join(re.findall(r"<mark>(.*?)</mark>", view, re.DOTALL)))
    assert "".join(trained) == answer + "<|im_end|>" and trained[-1] == "<|im_end|>"
    assert trained[:2] == [tokenizer.decode([token]) for token in tokenizer.encode("a red")]
    [kept] = re.findall(r'<span class="kept-plain">(.*?</span>)</span>', view)
    assert "".join(tokens(kept)).strip() == "<|im_end|>" and len(tokens(kept)) > 1


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_page_draws_a_box_around_what_it_stands_for(check, tmp_path, family):
    picture = Image.new("RGB", (300, 200))
    picture.paste("white", (150, 40, 270, 120))
    picture.save(tmp_path / "a.png")
    turns = [ASKED | {"content": "Find <ref-object>"}, ANSWERED | {"content": "<ref-object><bbox>"}]
    row = {"image": "a.png", "messages": turns, "objects": {"ref": ["a&b"] * 2, "bbox": [[150, 40, 270, 120]]}}
    _, page = check([row], "--json", "data.max_pixels=20000", family=family)
    [encoded] = re.findall(r"base64,([^\"]+)", page)
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))).astype(int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 1] > 80)  # the pen is magenta
    drawn = np.array([xs.min(), ys.min(), xs.max(), ys.max()]) / (pixels.shape[1::-1] * 2)
    assert drawn == pytest.approx([0.5, 0.2, 0.9, 0.6], abs=0.015)
    assert "; 1: a&amp;b</figcaption>" in page and "a&b" not in page


def test_the_two_answers_of_a_pair_are_shown_apart(check):
    output, page = check([{"question": "Colour?", "chosen": "red", "rejected": "blue"}], "loss.objective=dpo")
    assert re.findall(r'<h4>(\w+)</h4><pre class="joined">.*?<mark>(\w+)', page) == [
        ("chosen", "red"),
        ("rejected", "blue"),
    ]
    assert "layout preference pair; question from question, chosen from chosen, rejected from rejected" in output


@pytest.mark.parametrize("name", ["glaive_toolcall_en_demo.json", "reason_tool_use_demo_50.jsonl", "dpo_en_demo.json"])
def test_public_files_with_tools_reasoning_and_preferences_lose_no_row(check, real_data, name):
    path = real_data / "conversations" / name
    rows = len(path.read_text().splitlines() if name.endswith("l") else json.loads(path.read_text()))
    found = json.loads(check({"path": path}, "--full", "--json", "data.max_length=100000", family="qwen3_5")[0])
    assert (len(found["samples"]), found["skipped"], found["unused_fields"]) == (rows, {}, {path.stem: []})


def test_vqa_rad_trains_with_only_its_root_set(real_data, tmp_path, caplog):
    source = {"path": real_data / "vqa-rad/train.json", "root": real_data / "vqa-rad/images"}
    rows = jobs.train("vlm", tmp_path, [source])
    assert "answer from answer; media in 100% of 512 rows; unused fields: qid, image_organ," in caplog.text
    assert rows[-1]["loss"] < rows[0]["loss"] and not any(key.startswith("skipped") for key in rows[-1])
