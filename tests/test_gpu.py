"""`pytest -m gpu`: the paths that only a CUDA device takes. Without one they are skipped."""

import math

import pytest
import torch

from data.recipes.base import make_batch
from models.vlm import attention
from tests.support import jobs
from tests.support.vlm import example_of
from tests.test_vlm import ROWS, build
from training.ranks import Ranks
from training.run.launcher import Layout
from training.settings import RunConfig
from training.step import Stepper

pytestmark = pytest.mark.gpu


def on_gpu(tmp_path, name, task, source, *overrides):
    jobs.Job(tmp_path, jobs.arguments(task, tmp_path / name, source, *overrides)).wait(seconds=600)
    return jobs.metrics(tmp_path / name)


@pytest.mark.parametrize("causal", [True, False])
def test_variable_length_attention_equals_attention_for_each_sample(causal):
    lengths = [5, 130, 1, 64]
    tensors = [torch.randn(1, heads, sum(lengths), 64, device="cuda", requires_grad=True) for heads in (4, 2, 2)]
    if not attention._has_varlen_kernel(tensors[0].bfloat16()):
        pytest.skip("this GPU has no FlashAttention")
    options = (
        {"segments": attention.Segments(lengths, tensors[0].device)}
        if causal
        else {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0)}
    )
    fast, plain = (
        attention.attend(None, *(tensor.to(dtype) for tensor in tensors), **options)[0].float()
        for dtype in (torch.bfloat16, torch.float32)
    )
    torch.testing.assert_close(fast, plain, atol=3e-2, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), tensors) for output in (fast, plain)), atol=0.2, rtol=0.05
    )


@pytest.mark.parametrize(
    "options",
    [
        ["train.precision=bf16"],
        ["train.precision=fp16"],
        ["train.precision=bf16", "model.compile=true", "data.num_workers=2"],
    ],
)
def test_half_precision_follows_fp32(corpus, tmp_path, options):
    common = ["vlm", corpus / "media.jsonl", f"data.val=[{corpus}/val.tar]", "eval.generate_samples=4"]
    jobs.assert_close(on_gpu(tmp_path, "half", *common, *options), on_gpu(tmp_path, "full", *common), 0.1)


def test_fp16_with_two_optimizers_trains_both_networks(corpus, tmp_path):
    last = on_gpu(
        tmp_path,
        "run",
        "tokenizer",
        corpus / "shards",
        "train.precision=fp16",
        "train.steps=12",
        "loss.gan={weight: 0.5, width: 8, layers: 2, adaptive: true}",
    )[-1]
    assert last["nonfinite_steps"] < 8 and all(
        0 < last[name] < math.inf for name in ("grad_norm", "grad_norm/discriminator")
    )


def test_a_step_never_waits_for_the_gpu(parts, corpus):
    from accelerate import PartialState

    PartialState._reset_state()  # earlier tests chose the CPU
    recipe, task = build(parts.qwen("qwen3_vl"))
    stepper = Stepper(task, RunConfig(), Layout(precision="bf16"), Ranks(), 9)
    batch = torch.utils.data._utils.pin_memory.pin_memory(
        make_batch(recipe, [example_of(recipe, row, corpus, True) for row in ROWS]) | {"index": 0}
    )
    stepper.step(1, [batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        tally, _ = stepper.step(2, [batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
        PartialState._reset_state()
    assert math.isfinite(tally.means(stepper.ranks)["loss"])
