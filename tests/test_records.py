"""What a run writes besides its checkpoints: trackers, curves, comparisons, and the same on a full disk."""

import json
import os
import resource
import shutil
from functools import partial

import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.support import jobs, small_job
from tests.support.small_job import contents
from training import RunError
from training.run.curves import draw_curves


def test_tensorboard_shows_each_step_once_with_the_logged_loss(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    small_job.train(run, corpus, "log.trackers=[tensorboard]")
    shutil.rmtree(run / "checkpoints/step_00000004")
    rows = small_job.train(run, corpus, "log.trackers=[tensorboard]", "train.steps=5", "penalty.weight=2")
    shown = EventAccumulator(str(run / "tensorboard/triptych")).Reload().Scalars("loss")
    jobs.assert_close([{"step": event.step, "loss": event.value} for event in shown], rows)


def test_wandb_keeps_its_id_through_a_resume(corpus, tmp_path):
    for steps in (1, 2):
        small_job.train(tmp_path / "run", corpus, "log.wandb=offline", f"train.steps={steps}")
    names = {path.name for path in tmp_path.glob("run/wandb/offline-*/*.wandb")}
    assert names == {f"run-{(tmp_path / 'run/wandb_id').read_text()}.wandb"}


def test_a_tracker_that_is_unknown_or_not_installed_is_refused(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    for name, message in (("tensorbord", "no tracker is named 'tensorbord'"), ("mlflow", "pip install mlflow")):
        with pytest.raises(RunError, match=message):
            small_job.train(tmp_path / "run", corpus, f"log.trackers=[{name}]")
    assert not (tmp_path / "run").exists()


def test_the_curves_have_a_panel_for_every_term_and_metric(tmp_path, monkeypatch):
    names = ["loss", *(f"loss/term{number}" for number in range(13)), "agreement", r"$\price$"]
    row = dict.fromkeys([*names, "val/loss", "val/psnr", "source/a/loss", "data_wait"], 1.0)
    save, titles = Figure.savefig, []

    def noting(figure, *arguments, **options):
        titles.extend(axes.get_title() for axes in figure.axes if axes.lines)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", noting)
    draw_curves({"run": [row | {"step": step} for step in (1, 2)]}, tmp_path / "curves.png")
    assert titles == [*names, "psnr"] and Image.open(tmp_path / "curves.png").height > 1000


def test_compare_shows_what_differs_beside_the_last_and_best_figures(corpus, tmp_path, capsys):
    slow, wild, validation = tmp_path / "slow", tmp_path / "wild", [f"data.val=[{corpus}/val.tar]", "eval.every=1"]
    small_job.train(slow, corpus, *validation)
    small_job.train(wild, corpus, *validation, "train.steps=2")
    rows = small_job.train(wild, corpus, *validation, "penalty.weight=50")
    capsys.readouterr()
    jobs.run("tools.compare", slow, wild, "--json", "--output", tmp_path / "both.png")
    report = json.loads(capsys.readouterr().out)
    assert [run["settings"] for run in report.values()] == [{"penalty.weight": 1}, {"penalty.weight": 50}]
    assert "after step 2, penalty.weight: 1.0 -> 50.0" in report[str(wild)]["edits"]
    best = min(rows, key=lambda row: row["val/loss"])
    assert best["step"] <= 2 and report[str(wild)]["figures"]["val/loss"] == {
        "last": {"step": 4, "value": rows[-1]["val/loss"]},
        "best": {"step": best["step"], "value": best["val/loss"]},
    }
    colours = {colour for _, colour in Image.open(tmp_path / "both.png").convert("RGB").getcolors(1 << 24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours

    jobs.run("tools.compare", slow, wild, "--output", tmp_path / "both.png")
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["penalty.weight", "1.0", "50.0"] in table
    assert [line[-3:] for line in table if line[:2] == ["val/loss,", "best"]] == [
        [f"{best['val/loss']:.4g}", "at", str(best["step"])]
    ]
    with pytest.raises(RunError, match="export is not a run folder"):
        jobs.run("tools.compare", slow / "export")


def no_room_after(owner, method, size):
    """For `before`: once `method` is called, the kernel refuses to let any file grow past `size(self)`."""
    original = getattr(owner, method)

    def limited(self, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size(self), size(self)))
        return original(self, *arguments)

    setattr(owner, method, limited)


def half_a_line_more(metrics):
    return metrics.path.stat().st_size + 50


def less_than_the_weights(task):
    return 5000


@pytest.mark.parametrize("during", ["metrics.jsonl", "export"])
def test_a_full_disk_gives_one_message_and_leaves_nothing_partial(corpus, tmp_path, during):
    from training.run.metrics import MetricsLog

    run = tmp_path / "run"
    expected = small_job.train(tmp_path / "whole", corpus, "train.steps=10")
    small_job.train(run, corpus, "train.steps=8")
    earlier_export = contents(run / "export")
    where = (
        (small_job.Small, "export", less_than_the_weights)
        if during == "export"
        else (MetricsLog, "write", half_a_line_more)
    )
    words = small_job.arguments(run, corpus, "train.steps=10")
    output = jobs.Job(tmp_path, words, before=partial(no_room_after, *where)).wait(1)
    assert output.count("\nerror: ") == 1 and f"could not write {run / during}" in output and "Traceback" not in output
    assert not list(run.glob(".*.partial")) and contents(run / "export") == earlier_export
    assert (run / "metrics.jsonl").read_text().endswith("}\n")
    jobs.run(*words)
    assert jobs.losses(jobs.metrics(run)) == jobs.losses(expected)


def test_an_export_has_the_permissions_of_any_new_file(corpus, tmp_path):
    previous = os.umask(0o022)
    try:
        small_job.train(tmp_path / "run", corpus, "train.steps=0")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "run/export").iterdir()} == {0o644}
