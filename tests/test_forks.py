"""A fork's job trains, and every tool uses it. examples/distill.py is the fork."""

import json

import pytest
import torch

from models import load_vlm
from tests.support import files, jobs
from tests.support.vlm import chat, recipe_for, stock_inputs
from training import RunError
from training.run.tensors import stored_shapes

JOB = ["--job", jobs.ROOT / "examples/distill.py"]


@pytest.fixture(scope="module")
def distilled(corpus, parts, tmp_path_factory):
    """Trained under FSDP2 on two processes."""
    folder = tmp_path_factory.mktemp("distill")
    settings = [f"distill.teacher={parts.qwen('qwen3_vl')}", "seed=1", f"data.val=[{corpus}/val.tar]"]
    words = ["examples.distill", *jobs.arguments("vlm", folder / "run", corpus / "shards", *settings)[1:]]
    jobs.Job(folder, [*words, "train.parallel=fsdp"], 2).wait()
    return folder / "run", words


def test_it_trains_under_fsdp_as_on_one_process_and_saves_no_teacher(distilled, tmp_path):
    run, words = distilled
    jobs.run(*words, f"output_dir={tmp_path}")
    rows = jobs.metrics(run)
    jobs.assert_close(rows, jobs.metrics(tmp_path))
    assert rows[1]["loss/kl"] > 0.01 and rows[1]["loss"] == pytest.approx(rows[1]["loss/text"] + rows[1]["loss/kl"])
    assert 0 <= rows[-1]["val/teacher_agreement"] <= 1 and "teacher_agreement" in rows[1]
    names = stored_shapes(run / "checkpoints/step_00000004")
    assert any("language_model" in name for name in names) and not any("teacher" in name for name in names)


def test_the_kl_term_is_that_of_the_two_stock_models(distilled, corpus, parts, tmp_path):
    row = chat(["picture.jpg", "What?"], "red blue")
    files.write_jsonl(tmp_path / "row.jsonl", [row])
    jobs.run(
        "tools.evaluate", distilled[0], tmp_path / "row.jsonl", f"data.val.0.root={corpus}", "--output", tmp_path, *JOB
    )
    export = str(distilled[0] / "export")
    recipe = recipe_for(export)[0]
    inputs = stock_inputs(recipe, [row], corpus)
    targets = len(recipe.processor.tokenizer("red blue<|im_end|>").input_ids)
    ours, theirs = (
        load_vlm(name)[0](**inputs).logits[0, -targets - 2 : -2] for name in (export, parts.qwen("qwen3_vl"))
    )
    expected = torch.nn.functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    assert json.loads((tmp_path / "metrics.json").read_text())["val/loss/kl"] == pytest.approx(
        expected.item(), abs=1e-5
    )


def test_evaluate_gives_the_run_s_own_loss(distilled, tmp_path):
    run = distilled[0]
    for model in (run, run / "export"):
        jobs.run("tools.evaluate", model, "--output", tmp_path, *JOB)
        found = json.loads((tmp_path / "metrics.json").read_text())
        assert found["val/loss"] == pytest.approx(jobs.metrics(run)[-1]["val/loss"], abs=1e-5)


def test_the_other_tools_work_with_the_job_and_refuse_by_name_without_it(distilled, corpus, tmp_path, capsys):
    run = distilled[0]
    calls = {
        "check": [run / "config.yaml", "--json", "--samples", 2],
        "generate": [run, corpus / "picture.jpg"],
        "predict": [run / "export", corpus / "val.tar", "--output", tmp_path / "lines.jsonl"],
        "export": [run, tmp_path / "again"],
        "evaluate": [run / "export", "--output", tmp_path],
    }
    for tool, words in calls.items():
        with pytest.raises(RunError, match="job 'distill'"):
            jobs.run(f"tools.{tool}", *words)
        jobs.run(f"tools.{tool}", *words, *JOB)
    assert len(json.loads(capsys.readouterr().out.splitlines()[0])["samples"]) == 2
    assert len((tmp_path / "lines.jsonl").read_text().splitlines()) == 11
    torch.testing.assert_close(*(load_vlm(path)[0].state_dict() for path in (run, tmp_path / "again")))
    with pytest.raises(RunError, match="job 'distill', and --job gives 'WithLengthLoss'"):
        jobs.run("tools.evaluate", run, "--job", "examples/add_a_loss.py")


def test_the_new_section_is_fixed_on_resume_but_for_its_editable_key(distilled, tmp_path):
    words = [*distilled[1], f"output_dir={tmp_path}", "data.val=[]"]
    jobs.run(*words, "train.steps=1")
    with pytest.raises(RunError, match=r"distill\.temperature"):
        jobs.run(*words, "train.steps=2", "distill.temperature=2")
    jobs.run(*words, "train.steps=2", "distill.weight=0.5")
    last = jobs.metrics(tmp_path)[-1]
    assert last["loss"] == pytest.approx(last["loss/text"] + 0.5 * last["loss/kl"])
