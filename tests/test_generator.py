"""examples/train_generator.py: a job that uses only what any fork can."""

import io
import json
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForCausalLM

from data import DataError
from examples import train_generator
from models import ModelError, load_visual_tokenizer
from tests.support import files, jobs, visual
from tools.jobs import open_trained
from training import RunError

JOB = ["--job", "examples/train_generator.py"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generator")
    visual.write_tokenizer(folder / "tokenizer", "dar")
    visual.write_class_folders(folder / "pictures")
    jobs.Job(folder, ["tools.encode", folder / "tokenizer", folder / "pictures", folder / "tokens", "--flip"]).wait()
    return folder


def arguments(folder, output, *overrides, config="demo"):
    return [
        "examples.train_generator",
        jobs.ROOT / f"configs/generator/{config}.yaml",
        *jobs.SMALL,
        f"output_dir={output}",
        "prepare={tokenizer: null, pictures: null}",
        f"data={{train: [{folder}/tokens], val: [{folder}/pictures], image_size: 16, num_workers: 0}}",
        f"model={{tokenizer: {folder}/tokenizer, layers: 2, width: 16, heads: 2, dropout: 0.1}}",
        "eval={batch_size: 4, max_samples: 10, generate_samples: 1}",
        "metrics={grid_samples: 2, inception: null}",
        "checkpoint.best=null",
        *overrides,
    ]


@pytest.fixture(scope="module")
def scored(parts):
    return f"metrics={{frechet_backbone: {parts.dinov2}, frechet_image_size: 28}}"


@pytest.fixture(scope="module")
def run(folder, scored):
    jobs.Job(folder, arguments(folder, folder / "run", scored)).wait()
    return folder / "run"


def untrained(folder, *overrides):
    words = arguments(folder, folder / "unused", *overrides)[1:]
    task = train_generator.JOB.build(train_generator.JOB.load_config(list(map(str, words)))).model
    visual.scrambled(task.llama)
    return task


@pytest.mark.parametrize(("name", "millions"), [("llamagen_b", 111), ("llamagen_l", 343)])
def test_the_configs_have_llamagen_s_sizes_and_train(folder, tmp_path, name, millions):
    config = train_generator.JOB.load_config([f"configs/generator/{name}.yaml"])
    with torch.device("meta"):
        llama = train_generator.build_llama(config.model, 16384, 1000, 256)
    assert llama.num_parameters() == pytest.approx(millions * 1e6, rel=0.01)
    jobs.run(*arguments(folder, tmp_path, "train.steps=1", config=name))
    assert jobs.metrics(tmp_path)[-1]["val/loss"] == pytest.approx(torch.tensor(32 + 3 + 1).log().item(), abs=0.05)


def test_the_loss_is_a_stock_llama_s_and_a_share_of_the_classes_is_dropped(folder):
    task = untrained(folder, "model.dropout=0", "model.class_dropout=0.25")
    batch = {"codes": torch.randint(32, (400, 1, 8)), "labels": torch.randint(3, (400,))}
    tokens = torch.cat([32 + batch["labels"][:, None], batch["codes"][:, 0]], dim=1)
    torch.testing.assert_close(task(batch)["codes"].sum / 3200, task.llama(tokens, labels=tokens).loss)
    seen = []
    task.llama.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0]))
    task.train()(batch)
    assert (seen[0] == 35).float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert ((seen[0] == 35) | (seen[0] == tokens[:, 0])).all()


@pytest.mark.parametrize(
    ("settings", "scales", "temperature", "top_k"),
    [
        ("{guidance: 1, temperature: 1}", [1] * 8, 1, 32),
        ("{guidance: 3, temperature: 0}", [3] * 8, 1, 1),
        ("{guidance: 1, final_guidance: 8, temperature: 4, top_k: 5}", range(1, 9), 4, 5),
    ],
)
@torch.no_grad()
def test_sampling_with_the_kv_cache_equals_sampling_without(folder, settings, scales, temperature, top_k):
    task, classes = untrained(folder, f"metrics={settings}"), torch.tensor([0, 2, 1, 2])
    torch.manual_seed(1)
    sampled = task.sample_codes(classes)
    torch.manual_seed(1)
    codes = torch.empty(4, 0, dtype=torch.long)
    for scale in scales:
        of_class, of_null = (
            task.llama(torch.cat([first[:, None], codes], dim=1), use_cache=False).logits[:, -1, :32]
            for first in (32 + classes, torch.full((4,), 35))
        )
        logits = of_null + scale * (of_class - of_null)
        kept = F.one_hot(logits.topk(top_k).indices, 32).sum(1)
        codes = torch.cat([codes, ((logits / temperature).softmax(1) * kept).multinomial(1)], dim=1)
    assert torch.equal(sampled, codes[:, None]) and len(codes.unique()) > 3


def test_the_export_is_a_stock_model_whose_card_draws_a_picture(run, folder):
    model, trained = (
        AutoModelForCausalLM.from_pretrained(run / "export"),
        open_trained(str(run), [], train_generator.JOB),
    )
    assert type(model).__name__ == "LlamaForCausalLM" and model.config.classes == visual.CLASSES
    assert model.config.visual_tokenizer["fingerprint"] == load_visual_tokenizer(folder / "tokenizer").fingerprint()
    torch.testing.assert_close(model.state_dict(), trained.model.llama.state_dict())
    names = {"FOLDER": run / "export"}
    exec(trained.model.usage().replace("triptych.models", "models"), names)
    assert names["images"].shape == (1, 3, 16, 16)


def test_the_four_tools_work_through_the_job_s_file(run, folder, tmp_path, capsys):
    last = jobs.metrics(run)[-1]
    jobs.run("tools.export", run, tmp_path / "export", *JOB)
    for model in (run, tmp_path / "export"):
        jobs.run("tools.evaluate", model, "eval.max_samples=10", "--output", tmp_path / "scores", *JOB)
        figures = json.loads((tmp_path / "scores/metrics.json").read_text())
        for name in ("val/loss", "val/frechet_dinov2"):
            assert figures[name] == pytest.approx(last[name], rel=1e-4) and last[name] > 0
    assert Image.open(tmp_path / "scores/samples.png").size == (2 * 18 + 2, 3 * 18 + 2)  # a row for each class
    jobs.run("tools.generate", tmp_path / "export", "--prompt", "cat; 0", "--output", tmp_path / "two.png", *JOB)
    assert Image.open(tmp_path / "two.png").size == (2 * 18 + 2, 2 * 18 + 2)
    with pytest.raises(RunError, match=r"'dog' is no class.*ant; bee; cat"):
        jobs.run("tools.generate", run, "--prompt", "dog", *JOB)
    with pytest.raises(RunError, match="belongs to the job 'train_generator'"):
        jobs.run("tools.generate", run)
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        jobs.run("tools.check", run / "config.yaml", "--json", *JOB)
    assert "tokens" in json.loads(capsys.readouterr().out)["unused_fields"]


def test_fsdp_on_two_processes_trains_and_samples_as_one_does(run, folder, scored, tmp_path):
    jobs.Job(tmp_path, arguments(folder, tmp_path / "run", scored, "train.parallel=fsdp"), 2).wait()
    rows, expected = jobs.metrics(tmp_path / "run"), jobs.metrics(run)
    jobs.assert_close(rows, expected)
    assert rows[0]["val/frechet_dinov2"] == pytest.approx(expected[0]["val/frechet_dinov2"], rel=1e-4)
    assert rows[-1]["val/samples"] == 10 and (tmp_path / "run/samples/step_00000004.png").exists()


def die_in_step_3():
    task, forward = train_generator.GeneratorTask, train_generator.GeneratorTask.forward
    task.forward = lambda self, batch: signal.raise_signal(9) if self.step == 3 else forward(self, batch)


def test_a_killed_run_resumes_with_identical_losses(run, folder, tmp_path):
    words = arguments(folder, tmp_path / "run", "data.val=[]", "checkpoint.background=false")
    jobs.Job(tmp_path, words, before=die_in_step_3).wait(-signal.SIGKILL)
    assert "resuming from" in jobs.Job(tmp_path, words).wait()
    assert jobs.losses(jobs.metrics(tmp_path / "run")) == jobs.losses(jobs.metrics(run))


def test_codes_of_another_tokenizer_are_refused_wherever_they_come_from(run, folder, tmp_path):
    other = f"model.tokenizer={visual.write_tokenizer(tmp_path / 'other', 'dar', seed=1)}"
    with pytest.raises(DataError, match="tokens was written by another tokenizer"):
        jobs.run(*arguments(folder, tmp_path / "a", other))
    shutil.copy(folder / "tokens/00000.tar", tmp_path / "copied.tar")
    with pytest.raises(DataError, match=r"copied\.tar was written by another tokenizer"):
        jobs.run(
            *arguments(
                folder, tmp_path / "b", other, f"data.train=[{tmp_path}/copied.tar]", "data.classes=[ant, bee, cat]"
            )
        )
    for model in (run, run / "export"):
        with pytest.raises(ModelError, match="other classes, or another order"):
            jobs.run("tools.generate", model, "data.classes=[bee, ant, cat]", "--output", tmp_path / "no.png", *JOB)
        with pytest.raises(ModelError, match="trained on the codes of another tokenizer"):
            jobs.run(
                "tools.generate",
                model,
                other,
                "data.train=[]",
                "data.classes=[ant, bee, cat]",
                "--output",
                tmp_path / "no.png",
                *JOB,
            )


def test_shards_that_name_no_tokenizer_need_the_user_s_word(folder, tmp_path):
    np.save(codes := io.BytesIO(), np.arange(8, dtype=np.uint16)[None])
    files.write_tar(
        tmp_path / "old.tar", [(str(key), {"codes.npy": codes.getvalue(), "cls": b"1"}) for key in range(8)]
    )
    words = arguments(folder, tmp_path / "run", f"data={{train: [{tmp_path}/old.tar], val: [], classes: 2}}")
    with pytest.raises(DataError, match="does not say which tokenizer"):
        jobs.run(*words)
    jobs.run(*words, "data.trust_unmarked_shards=true")
    losses = jobs.losses(jobs.metrics(tmp_path / "run"))
    assert losses[-1][1] < losses[0][1]
