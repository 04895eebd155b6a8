"""What the first release stored still opens, evaluates and resumes, and what its manual showed still runs.

released/make.py wrote the archive with that release's own code.
"""

import importlib
import json
import re
import runpy
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from data import make_loader
from data.sources import OPENERS
from models import load_mlm, load_visual_tokenizer, load_vlm
from tests.support import jobs
from tests.support.streams import config_of, keys_of, read
from tools.importers import Options, read_items
from training import RunError

RUNS = ["vlm", "vlm_lora", "tokenizer", "tokenizer_gan_ema", "mlm"]
PUBLIC = {
    "data": "BadSample DataError MLMData MLMRecipe Stream TokenizerData TokenizerRecipe VLMData VLMRecipe make_loader "
    "text_corpus",
    "data.video": "Clip FrameSampling read_video",
    "data.recipe": "Recipe",
    "models": "MLMConfig MLMLoss MLMTask ModelError Task Term TokenizerConfig TokenizerLoss TokenizerMetrics "
    "TokenizerTask VLMConfig VLMLoss VLMMetrics VLMTask build_image_bert load_mlm load_processor load_text_tokenizer "
    "load_visual_tokenizer load_vlm",
    "models.vlm.rows": "FLAT_FAMILIES",
    "models.tokenizer.quantizers": "QUANTIZERS Quantizer",
    "training": "RunConfig RunError command fit load_config start_run",
    "tools.importers": "Item Options read_items",
}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "released/bc7350e.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def python_block(page):
    return re.search(r"```python\n(.*?)```", Path("docs", page).read_text(), re.DOTALL)[1].replace("triptych.", "")


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_and_its_export_give_the_figures_that_they_gave(released, name):
    # The controls now pair pictures in another way.
    expected = {key: value for key, value in released[name]["figures"].items() if "shuffled" not in key}
    for model in (f"runs/{name}", f"runs/{name}/export"):
        jobs.run("tools.evaluate", model)
        found = json.loads(Path("evaluation/metrics.json").read_text())
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_with_the_losses_that_the_release_gave(released, name):
    jobs.run(f"train_{name.partition('_')[0]}", f"runs/{name}/config.yaml", "train.steps=4")
    expected = [{"step": step, "loss": loss} for step, loss in released[name]["losses"]]
    jobs.assert_close(jobs.metrics(f"runs/{name}"), expected)
    assert json.loads(Path(f"runs/{name}/export/triptych.json").read_text())["step"] == 4


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_checkpoint_exports_the_weights_of_the_stored_export(name):
    load = {"vlm": lambda path: load_vlm(path)[0], "tokenizer": load_visual_tokenizer, "mlm": lambda p: load_mlm(p)[0]}
    jobs.run("tools.export", f"runs/{name}", "again")
    stored, again = (load[name.partition("_")[0]](path).state_dict() for path in (f"runs/{name}/export", "again"))
    torch.testing.assert_close(again, stored, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["shards/train", "arrow"])
def test_prepared_data_is_read_whole(source):
    captions = {key[:2]: text for b in make_loader(source) for key, text in zip(b["keys"], b["captions"], strict=True)}
    assert captions == {f"{index:02d}": Path(f"photos/{index:02d}.txt").read_text() for index in range(20)}


def test_the_public_names_are_still_there():
    for module, names in PUBLIC.items():
        assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []


def test_the_released_example_trains_and_the_tools_take_it_as_a_job(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["add_a_loss.py", "vlm.yaml", "output_dir=forked"])
    runpy.run_path("examples/add_a_loss.py")["main"]()
    last = jobs.metrics("forked")[-1]
    assert last["val/loss"] == pytest.approx(last["val/loss/text"] + 0.1 * last["val/loss/length"])
    with pytest.raises(RunError, match="WithLengthLoss"):
        jobs.run("tools.evaluate", "forked")
    jobs.run("tools.evaluate", "forked", "--job", "examples/add_a_loss.py")
    assert json.loads(Path("evaluation/metrics.json").read_text())["val/loss"] == pytest.approx(last["val/loss"])


def test_the_released_manual_s_code_runs(monkeypatch):
    monkeypatch.setitem(OPENERS, "lines", None)
    exec(python_block("extending.md"), {})
    Path("corpus.txt").write_text("a\nb\nc\n")
    assert sorted(keys_of(read(config_of("lines://corpus.txt", lanes=1), 1)[0])) == ["0", "1", "2"]

    exec(python_block("data.md").replace("datasets/coco-small", "shards"), names := {})
    assert names["batch"]["images"].shape == (4, 3, 32, 32)

    names = {"images": names["batch"]["images"] / 127.5 - 1}
    exec(python_block("models.md").replace("tokenizer_demo", "tokenizer_gan_ema"), names)
    assert names["codes"].shape == (4, 16, 16) and names["images"].shape == (4, 3, 32, 32)


def test_an_imported_item_still_works_as_a_named_tuple():
    item = min(read_items(Path("photos"), Options()), key=lambda item: item[0])
    name, path, captions, label, _, problem = item._replace(path=Path("other.jpg"))
    assert (name, path, label, problem) == ("00.jpg", Path("other.jpg"), None, None)
    assert captions == [Path("photos/00.txt").read_text()]
