"""`pytest -m gpu`: the paths that only a CUDA device takes. Without one they are skipped."""

import math

import pytest
import torch
from accelerate import PartialState
from torch.utils.data._utils.pin_memory import pin_memory

from models.vlm import attention
from tests.support import jobs, steps
from tools.planning.trial import longest_answers
from training.ranks import Ranks
from training.run.launcher import Layout
from training.step import Stepper

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_the_gpu():
    """Accelerate keeps one state for a process, and the other tests choose the CPU."""
    PartialState._reset_state()
    assert Ranks().device.type == "cuda"
    yield
    PartialState._reset_state()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    steps.write_sources(folder)
    return folder


@pytest.fixture
def train(sources, tmp_path):
    def train(case, *overrides):
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        jobs.run(*steps.arguments(case, sources, output, *overrides))
        return jobs.metrics(output)

    return train


@pytest.mark.parametrize("kind", ["samples", "shared prompts", "pictures"])
def test_variable_length_attention_equals_attention_for_each_segment(kind):
    lengths = [5, 130, 1, 64, 200]
    tensors = [torch.randn(1, heads, sum(lengths), 64, device="cuda", requires_grad=True) for heads in (4, 2, 2)]
    if not attention._has_varlen_kernel(tensors[0].bfloat16()):
        pytest.skip("this GPU has no FlashAttention")
    options = {
        "samples": {"segments": attention.Segments(lengths, tensors[0].device)},
        "shared prompts": {"segments": attention.Segments(lengths, tensors[0].device, [None, 0, 1, 1, 1])},
        "pictures": {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0)},
    }[kind]
    fast, plain = (
        attention.attend(None, *(tensor.to(dtype) for tensor in tensors), **options)[0].float()
        for dtype in (torch.bfloat16, torch.float32)
    )
    torch.testing.assert_close(fast, plain, atol=3e-2, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), tensors) for output in (fast, plain)), atol=0.2, rtol=0.05
    )


@pytest.mark.parametrize("case", sorted(steps.CASES.keys() - {"grpo"}))
def test_half_precision_follows_fp32(train, case):
    jobs.assert_close(train(case), train(case, "train.precision=fp32"), 0.1)


@pytest.mark.parametrize("case", ["shared_prompts", "dpo"])
def test_shared_prompts_train_as_separate_padded_rows_do(train, case):
    shared, padded = train(case), train(case, "model.flat_rows=false")
    jobs.assert_close(shared, padded, 0.05)
    assert shared[0]["grad_norm"] == pytest.approx(padded[0]["grad_norm"], rel=0.05)


def test_grpo_samples_and_starts_at_its_reference(train, sources):
    rows = train("grpo", f"data.val=[{sources}/mixed.jsonl]", "eval.generate_samples=4")
    first = next(row for row in rows if "loss" in row)
    assert first["loss/kl"] == pytest.approx(0, abs=1e-3) and 1 <= first["answer_length"] <= 4
    assert all(row.get("nonfinite_steps", 0) == 0 for row in rows) and "val/reward" in rows[-1]


def test_compiled_blocks_with_loader_workers_follow_eager_ones(train, sources):
    validated = [f"data.val=[{sources}/mixed.jsonl]", "eval.generate_samples=4"]
    jobs.assert_close(train("sft", *validated, "model.compile=true", "data.num_workers=2"), train("sft"), 0.05)


def test_muon_in_bf16_follows_fp32(train):
    rows = train("sft", "optimizer.kind=muon")
    jobs.assert_close(rows, train("sft", "optimizer.kind=muon", "train.precision=fp32"), 0.1)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.1


def test_fp16_with_two_optimizers_trains_both_networks(train):
    last = train("tokenizer", "train.precision=fp16", "train.steps=12")[-1]
    assert last["nonfinite_steps"] < 8
    assert all(0 < last[name] < math.inf for name in ("grad_norm", "grad_norm/discriminator"))


@pytest.mark.parametrize("case", steps.CASES)
def test_a_step_never_waits_for_the_gpu(sources, case):
    config, model, batch = steps.build(case, sources)
    stepper, batch = Stepper(model, config, Layout(precision=config.train.precision), Ranks(), 9), pin_memory(batch)
    with longest_answers():  # sampling does wait
        stepper.step(1, [batch])
        torch.cuda.set_sync_debug_mode("error")
        try:
            tally, _ = stepper.step(2, [batch, batch])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(tally.means(stepper.ranks)["loss"])
