"""tools.predict and tools.evaluate, on a demo that has really learned."""

import json
import signal

import pytest

from data import make_loader
from tests.support import files, jobs
from training import RunError

QUESTION = "Describe this in one sentence."
SHAPES = "demo://shapes/val"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    settings = ["train.steps=150", "train.micro_batch_size=16", "eval.every=0", "eval.max_samples=48"]
    jobs.run("train_vlm", "configs/vlm/demo.yaml", f"output_dir={folder}", *settings)
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def predict(model, output, *words, source=SHAPES):
    take = ["data.val.0.take=24"] if source == SHAPES else []
    jobs.run("tools.predict", model, source, *take, "--output", output, "--batch-size", 5, *words)
    return lines(output)


def evaluate(output, *words):
    jobs.run("tools.evaluate", *words, "--output", output)
    return json.loads((output / "metrics.json").read_text())


def test_a_short_demo_learns_from_the_pictures(demo, tmp_path):
    """There are 72 captions."""
    first, last = (jobs.metrics(demo)[index]["val/exact_match"] for index in (0, -1))
    shuffled = evaluate(tmp_path, demo, "eval.max_samples=48", "data.val_control=shuffle_media", "eval.batch_size=1")
    assert first == 0 and last > 0.25 and shuffled["val/exact_match"] < 0.1


def test_predictions_are_those_of_validation_for_labelled_and_bare_pictures(demo, tmp_path):
    evaluate(tmp_path, demo, "eval.max_samples=24")
    expected = [(row["key"], row["prediction"]) for row in lines(tmp_path / "predictions.jsonl")]
    assert [(row["key"], row["prediction"]) for row in predict(demo, tmp_path / "a.jsonl")] == expected
    assert len({text for _, text in expected}) > 8

    (tmp_path / "bare").mkdir()
    batch = next(iter(make_loader(SHAPES, lambda image: image, batch_size=6)))
    for key, image in zip(batch["keys"], batch["images"], strict=True):
        image.save(tmp_path / f"bare/{key}.png")
    rows = predict(demo / "export", tmp_path / "b.jsonl", "--prompt", QUESTION, source=tmp_path / "bare")
    assert [(row["key"].removesuffix(".png"), row["prediction"]) for row in rows] == expected[:6]


def test_rows_keep_their_own_questions_unless_a_prompt_is_given(demo, corpus, tmp_path, capsys):
    picture = str(corpus / "picture.jpg")
    rows = [{"image": picture, "question": "Which colour?"}, {"image": "gone.jpg", "question": "What?"}]
    source = files.write_jsonl(
        tmp_path / "rows.jsonl", [*rows, {"image": picture, "question": "How?", "answer": "red"}]
    )
    found = predict(demo, tmp_path / "own.jsonl", source=source)
    assert [(row["question"], row["references"]) for row in found] == [("Which colour?", []), ("How?", ["red"])]
    assert "2 predictions" in (printed := capsys.readouterr().out) and "1 rows skipped" in printed
    found = predict(demo, tmp_path / "given.jsonl", "--prompt", "Say", source=source)
    assert [row["question"] for row in found] == ["Say", "Say"]


def test_an_interrupted_output_is_continued_and_another_request_is_refused(demo, tmp_path):
    output = tmp_path / "out.jsonl"
    expected = predict(demo, output)
    whole = output.read_bytes()
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:8])[:-20])
    assert predict(demo, output) == expected == predict(demo, output)
    with pytest.raises(RunError, match="another prompt"):
        predict(demo, output, "--prompt", "Which?")
    with pytest.raises(RunError, match="another model"):
        predict("configs/vlm/demo.yaml", output)
    assert output.read_bytes() == whole
    (tmp_path / "notes.jsonl").write_text('{"mine": 1}')
    with pytest.raises(RunError, match="--overwrite"):
        predict(demo, tmp_path / "notes.jsonl")
    assert (tmp_path / "notes.jsonl").read_text() == '{"mine": 1}'
    assert predict(demo, output, "--prompt", "Which?", "--overwrite")[0]["question"] == "Which?"


def test_sampled_predictions_are_the_same_on_two_processes_and_after_a_kill(demo, tmp_path):
    sampling = ["--temperature", 1.5, "--top-k", 20, "--top-p", 0.99]
    one = predict(demo, tmp_path / "one.jsonl", *sampling)
    assert one != predict(demo, tmp_path / "other.jsonl", *sampling, "--seed", 1)
    output = tmp_path / "two.jsonl"
    words = ["tools.predict", demo, SHAPES, "data.val.0.take=24", "--output", output, "--batch-size", 5, *sampling]
    job = jobs.Job(tmp_path, words)
    job.until(lambda: output.exists() and output.stat().st_size)
    job.send(signal.SIGKILL)
    job.kill()
    jobs.Job(tmp_path, words, 2).wait()
    assert lines(output) == one


def test_each_source_has_its_own_scores_and_cut_answers_are_counted(demo, tmp_path, caplog):
    sources = [{"path": SHAPES, "name": "a", "take": 8}, {"path": SHAPES, "name": "b", "skip": 8, "take": 4}]
    sources[1]["scores"] = ["anls", "exact_match"]
    words = [demo, f"data.val={json.dumps(sources)}", "metrics.scores=[exact_match]"]
    found = evaluate(tmp_path, *words)
    right = [row["prediction"] in row["references"] for row in lines(tmp_path / "predictions.jsonl")]
    assert [found[f"val/{name}exact_match"] for name in ("source/a/", "source/b/", "")] == pytest.approx(
        [sum(right[:8]) / 8, sum(right[8:]) / 4, sum(right) / 12]
    )
    assert found["val/anls"] == found["val/source/b/anls"] > 0.5 and "val/source/a/anls" not in found
    assert found["val/cut_off"] == 0 and "cut off" not in caplog.text
    assert evaluate(tmp_path, *words, "metrics.max_new_tokens=3")["val/cut_off"] == 12
    assert "12 of 12 answers were cut off at metrics.max_new_tokens=3" in caplog.text


def test_a_config_gives_the_baseline_and_an_earlier_evaluation_is_kept(demo, tmp_path):
    trained = evaluate(tmp_path, demo, "eval.max_samples=48")
    baseline = evaluate(tmp_path, demo / "config.yaml", "eval.max_samples=48")
    assert baseline["val/loss"] == pytest.approx(jobs.metrics(demo)[0]["val/loss"])
    assert (baseline["model"], baseline["data"]) == (f"{demo}/config.yaml", [SHAPES])
    assert baseline["settings"]["data"]["max_pixels"] == 4096
    assert json.loads((tmp_path / "old1/metrics.json").read_text()) == trained
    assert (tmp_path / "old1/predictions.jsonl").exists()


def test_a_reasoning_model_is_prompted_to_think_and_scored_without_its_thoughts(parts, corpus, tmp_path, capsys):
    answer = {"role": "assistant", "reasoning_content": "red blue", "content": "<|box_start|>(1,2),(30,40)<|box_end|>"}
    row = {"image": str(corpus / "picture.jpg"), "messages": [{"role": "user", "content": "What?"}, answer]}
    source = files.write_jsonl(tmp_path / "rows.jsonl", [row] * 2)
    settings = [
        f"model.name={parts.qwen('qwen3_5')}",
        f"data.val=[{source}]",
        "eval.generate_samples=1",
        "eval.every=0",
    ]
    settings += ["train.steps=50", "train.global_batch_size=2", "optimizer.lr=3e-3", "metrics.max_new_tokens=30"]
    assert jobs.train("vlm", tmp_path / "run", source, *settings, "checkpoint.every=0")[-1]["val/exact_match"] == 1
    line = predict(tmp_path / "run", tmp_path / "out.jsonl", source=source)[0]
    assert (line["reasoning"], line["prediction"]) == ("red blue", answer["content"])
    assert line["boxes"] == [{"label": None, "box": [0.0, 0.1, 1.4, 1.3]}]  # thousandths of 48 x 32 pixels
