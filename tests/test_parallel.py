"""Gloo processes under DDP and FSDP2 against one process."""

import ctypes
import json
import platform
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from models import load_visual_tokenizer
from models.vlm.tiny import tiny_model, tiny_processor
from tests.support import jobs
from training.run.tensors import stored_shapes
from training.throughput import rank_wait

STEADY = [
    "optimizer.schedule=constant",
    "optimizer.eps=1e-4",
]  # a larger epsilon keeps Adam from blowing rounding noise up


def overrides_for(task, corpus):
    validation = [
        f"data.val=[{corpus}/val.tar]",
        "eval.batch_size=4",
        "eval.generate_samples=9",
    ]  # 11 samples: 3 batches on 2 ranks
    return [*STEADY, *validation] + {
        "vlm": [],
        "tokenizer": ["loss.gan={weight: 0.5, start_step: 1, width: 8, layers: 2, lecam: 0.1}"],
        "mlm": ["optimizer.part_lr.vision=0"],  # batch norm that trains looks across a rank's samples
    }[task]


def validation_of(rows):
    return [
        {name: value for name, value in row.items() if name.startswith("val/")} for row in rows if "val/loss" in row
    ]


def launch(folder, words, ranks, before=None):
    folder.mkdir(exist_ok=True)
    jobs.Job(folder, words, ranks, before or partial(jobs.record_keys, folder)).wait()
    return jobs.metrics(folder)


@pytest.mark.parametrize("task", ["vlm", "tokenizer", "mlm"])
def test_one_process_ddp_and_fsdp_see_the_same_samples_and_figures(corpus, tmp_path, task):
    overrides = overrides_for(task, corpus)

    def run(name, ranks, *more):
        return launch(
            tmp_path / name, jobs.arguments(task, tmp_path / name, corpus / "shards", *overrides, *more), ranks
        )

    expected = run("one", 1)
    assert [figures["val/samples"] for figures in validation_of(expected)] == [11, 11]
    for parallel, workers in (("ddp", 2), ("fsdp", 0)):
        rows = run(parallel, 2, f"train.parallel={parallel}", f"data.num_workers={workers}")
        assert jobs.recorded_keys(tmp_path / parallel) == jobs.recorded_keys(tmp_path / "one")
        jobs.assert_close(rows, expected)
        assert (max(row.get("rank_wait", 0) for row in rows) > 0) == (task != "tokenizer")  # its samples are alike
        for ours, theirs in zip(validation_of(rows), validation_of(expected), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    if task == "tokenizer":  # the loader's own reader of sharded checkpoints against the export
        exported = load_file(tmp_path / "fsdp/export/model.safetensors")
        assert all(
            torch.equal(tensor, exported[name])
            for name, tensor in load_visual_tokenizer(tmp_path / "fsdp").state_dict().items()
        )


def test_a_run_moves_between_process_counts_and_layouts(corpus, tmp_path):
    overrides = [*STEADY, "train.ema=0.9", "train.steps=8"]
    expected = launch(tmp_path / "one", jobs.arguments("vlm", tmp_path / "one", corpus / "shards", *overrides), 1)
    legs = [
        (2, ["train.parallel=fsdp"]),
        (1, []),
        (4, ["train.parallel=fsdp", "train.shard_size=2"]),
        (2, ["train.parallel=ddp"]),
    ]
    for leg, (ranks, layout) in enumerate(legs, 1):
        rows = launch(
            tmp_path / "moved",
            jobs.arguments("vlm", tmp_path / "moved", corpus / "shards", *overrides, f"train.steps={2 * leg}", *layout),
            ranks,
        )
    assert jobs.recorded_keys(tmp_path / "moved") == jobs.recorded_keys(tmp_path / "one")
    jobs.assert_close(rows, expected)
    ours, theirs = (load_file(tmp_path / name / "export/model.safetensors") for name in ("moved", "one"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def one_modality_a_rank(folder):
    """Even lanes, and so rank 0, draw only from the first source."""
    from data.stream.lane import Lane

    Lane._choose = lambda lane: lane.index % 2
    jobs.record_keys(folder)


@pytest.mark.parametrize("model", ["full", "lora", "assembled"])
def test_a_text_only_rank_beside_an_image_and_video_rank(corpus, parts, tmp_path, model):
    sources = [{"path": corpus / f"{name}.jsonl", "weight": 1} for name in ("text", "media")]
    overrides = {
        "full": ["model.name=tiny://qwen2_5_vl", "model.activation_checkpointing=true"],
        "lora": ["model.lora={rank: 4}", "optimizer.part_lr.vision=0"],
        "assembled": [
            "model.name=null",
            f"model.vision_encoder={parts.siglip}",
            f"model.language_model={parts.language}",
        ],
    }[model]

    def run(name, ranks, *more):
        words = jobs.arguments(
            "vlm", tmp_path / name, sources, *STEADY, "train.steps=3", "data.frames=2", *overrides, *more
        )
        return launch(tmp_path / name, words, ranks, partial(one_modality_a_rank, tmp_path / name))

    expected = run("one", 1)
    assert (
        expected[-1]["source/text/samples"] == expected[-1]["source/media/samples"] == 12
        and "source/text/loss" in expected[-1]
    )
    for parallel in ("ddp", "fsdp"):
        jobs.assert_close(run(parallel, 2, f"train.parallel={parallel}"), expected)
        assert {name for line in (tmp_path / parallel / "keys0.jsonl").open() for name in json.loads(line)[2]} == {
            "text"
        }


def check_replicas_after_each_step():
    from training.step import Stepper

    step = Stepper.step

    def checked(self, *arguments):
        outcome = step(self, *arguments)
        for name, tensor in self.model.state_dict().items():
            theirs = tensor.clone()
            dist.broadcast(theirs, 0)
            assert torch.equal(tensor, theirs), name
        return outcome

    Stepper.step = checked


def test_codebooks_stay_equal_on_two_ranks_in_fp16_with_an_adaptive_gan(corpus, tmp_path):
    gan = "loss.gan={weight: 0.5, start_step: 1, width: 8, layers: 2, lecam: 0.1, adaptive: true, kind: non_saturating}"
    rows = launch(
        tmp_path,
        jobs.arguments("tokenizer", tmp_path, corpus / "shards", gan, "train.precision=fp16", "train.steps=5"),
        2,
        check_replicas_after_each_step,
    )
    assert rows[-1]["nonfinite_steps"] < 5 and rows[-1]["loss_scale"] == 2 ** (14 - rows[-1]["nonfinite_steps"])


def poison_rank_one_at_step_two():
    from models import TokenizerTask

    forward = TokenizerTask.forward

    def poisoned(self, batch):
        terms = forward(self, batch)
        if dist.get_rank() == 1 and self.step == 2:
            terms["reconstruction"] = terms["reconstruction"]._replace(sum=terms["reconstruction"].sum * float("nan"))
        return terms

    TokenizerTask.forward = poisoned


def test_a_non_finite_step_on_one_rank_is_skipped_on_all(corpus, tmp_path):
    rows = launch(
        tmp_path,
        jobs.arguments("tokenizer", tmp_path, corpus / "shards", "train.parallel=fsdp"),
        2,
        poison_rank_one_at_step_two,
    )
    assert [(row["loss"] is None, row["nonfinite_steps"]) for row in rows] == [
        (False, 0),
        (True, 1),
        (False, 1),
        (False, 1),
    ]


def contrast_like_one_large_batch(folder):
    from models import MLMTask

    def check(self, pair, log_scale):
        mine = pair.detach().requires_grad_()
        losses = contrast(self, mine, log_scale.detach())
        (ours,) = torch.autograd.grad(losses.sum(), mine)
        pairs = [torch.empty_like(mine) for _ in range(2)]
        dist.all_gather(pairs, mine.detach())
        whole = torch.cat(pairs, dim=1).requires_grad_()
        logits, right = whole[0] @ whole[1].T * log_scale.detach().exp(), torch.arange(whole.shape[1])
        expected = (
            sum(torch.nn.functional.cross_entropy(side, right, reduction="none") for side in (logits, logits.T)) / 2
        )
        torch.testing.assert_close(losses, expected.chunk(2)[dist.get_rank()])
        torch.testing.assert_close(ours, torch.autograd.grad(expected.sum(), whole)[0].chunk(2, dim=1)[dist.get_rank()])
        (folder / f"checked{dist.get_rank()}").touch()
        return contrast(self, pair, log_scale)

    contrast, MLMTask._contrast = MLMTask._contrast, check


def test_contrastive_negatives_cross_ranks_with_their_gradients(corpus, tmp_path):
    words = jobs.arguments(
        "mlm", tmp_path, corpus / "table.arrow", "loss.contrastive_weight=1", "train.parallel=fsdp", "train.steps=2"
    )
    launch(tmp_path, words, 2, partial(contrast_like_one_large_batch, tmp_path))
    assert len(list(tmp_path.glob("checked*"))) == 2


def note_private_memory_until_sharded(folder):
    import psutil

    from models import VLMTask
    from training.parallel import Parallel

    def private():
        ctypes.CDLL(None).malloc_trim(0)  # freed blocks would count too
        memory = psutil.Process().memory_info()
        seen.append(memory.rss - memory.shared)

    seen, build, cast = [], VLMTask.__init__, Parallel._cast

    def noting_cast(self, module):
        cast(self, module)
        private()
        (folder / f"grew{self.ranks.rank}").write_text(str(max(seen) - seen[0]))

    VLMTask.__init__ = lambda self, *arguments: private() or build(self, *arguments)
    Parallel._cast = noting_cast


def store_experts_as_published(path):
    """Qwen3-VL-MoE's own files hold the experts transposed, and `save_pretrained` does not."""
    weights = {
        name: (tensor.mT if ".experts." in name else tensor).contiguous() for name, tensor in load_file(path).items()
    }
    save_file(weights, path.with_suffix(".new"), metadata={"format": "pt"})
    path.with_suffix(".new").replace(path)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures memory through glibc")
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_vl", {"intermediate_size": 4096}), ("qwen3_vl_moe", {"num_experts": 4, "moe_intermediate_size": 1024})],
)
def test_under_fsdp_no_rank_holds_a_whole_copy_to_start(corpus, tmp_path, family, sizes):
    processor = tiny_processor(family)
    model = tiny_model(family, processor, {"hidden_size": 256, "num_hidden_layers": 12, **sizes})
    for part in (processor, model):
        part.save_pretrained(tmp_path / "model")
    store_experts_as_published(tmp_path / "model/model.safetensors")
    overrides = [f"model.name={tmp_path}/model", "train.parallel=fsdp", "train.steps=0"]
    words = jobs.arguments("vlm", tmp_path / "run", corpus / "shards", *overrides)
    launch(tmp_path, words, 2, partial(note_private_memory_until_sharded, tmp_path))
    whole = 4 * model.num_parameters()
    assert whole > 150e6 and all(int((tmp_path / f"grew{rank}").read_text()) < 0.8 * whole for rank in (0, 1))


def test_a_lora_run_under_fsdp_leaves_its_base_out_and_goes_on_in_one_process(corpus, parts, tmp_path):
    lora = [f"model.name={parts.qwen('qwen3_vl')}", "model.lora={rank: 4}", "optimizer.part_lr.vision=0", *STEADY]
    words = jobs.arguments("vlm", tmp_path / "run", corpus / "shards", *lora)
    launch(tmp_path / "run", [*words, "train.parallel=fsdp", "train.steps=3"], 2)
    stored = stored_shapes(tmp_path / "run/checkpoints/step_00000002")
    assert not [name for name in stored if "visual.blocks" in name or "embed_tokens" in name]
    jobs.run(*words)
    jobs.assert_close(jobs.metrics(tmp_path / "run"), jobs.train("vlm", tmp_path / "one", corpus / "shards", *lora))


def test_the_wait_for_other_ranks_follows_their_work():
    assert rank_wait(([100, 100], [100, 100])) == rank_wait(([7, 900],)) == 0
    assert rank_wait(([100, 300], [300, 100])) == pytest.approx(1 / 3)  # each meeting takes 300, and the mean is 200


def test_bad_data_on_two_ranks_is_a_message_and_never_a_hang(corpus, tmp_path):
    output = jobs.Job(tmp_path, jobs.arguments("vlm", tmp_path / "early", tmp_path / "gone.tar"), 2).wait(1)
    assert "gone.tar does not exist" in output and "Traceback" not in output
    sources = [{"path": corpus / f"{name}.jsonl", "weight": 1} for name in ("text", "media")]
    words = jobs.arguments("vlm", tmp_path / "late", sources, "data.max_skipped.run=3")
    assert "3 samples in a row were bad" in jobs.Job(tmp_path, words, 2, partial(spoil_rank_one, tmp_path)).wait(1)


def spoil_rank_one(folder):
    from data import BadSample, VLMRecipe

    examples = VLMRecipe.examples

    def spoiled(self, sample, rng, train):
        if train and sample.source == "media":
            raise BadSample("spoiled", "the test says so")
        return examples(self, sample, rng, train)

    VLMRecipe.examples = spoiled
    one_modality_a_rank(folder)
