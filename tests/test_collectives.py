"""Sharded weights are gathered right, and never by the collective that can crash gloo (see `whole`)."""

import json
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from models.vlm.lora import _is_unchanged
from tests.support import jobs
from training.parallel import whole


def main():
    """What each of the 4 processes of the first test runs."""
    dist.init_process_group("gloo")
    for sizes, placements in (((4,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)])):
        shard = partial(distribute_tensor, device_mesh=init_device_mesh("cpu", sizes), placements=placements)
        for shape in ((8, 3), (5, 3), (1, 4), (7, 2, 3)):  # even, uneven, and with ranks that hold nothing
            torch.manual_seed(0)
            original = torch.randn(shape)
            assert torch.equal(whole(shard(original)), original)
            assert _is_unchanged(shard(original), original) and _is_unchanged(shard(original.bfloat16()), original)
            edited = original.clone()
            edited[-1] += 1  # on one rank's shard alone
            assert not _is_unchanged(shard(edited), original)
    dist.barrier()
    print("all agree", flush=True)


def test_shards_of_any_size_are_gathered_and_compared(tmp_path):
    assert jobs.Job(tmp_path, [__name__], 4).wait().count("all agree") == 4


def note_collectives(folder):
    run = jobs.run

    def noting(*words):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(*words)
        names = {event.name() for event in profile.profiler.kineto_results.events()}
        if os.environ["RANK"] == "0":
            (folder / "collectives.json").write_text(json.dumps([name for name in names if name.startswith("c10d::")]))

    jobs.run = noting


@pytest.mark.parametrize("setting", ["optimizer.kind=muon", "model.lora={rank: 2, export: adapter}"])
def test_a_sharded_run_makes_no_coalesced_collective(corpus, parts, tmp_path, setting):
    overrides = [setting, f"model.name={parts.qwen('qwen3_vl')}", "train.parallel=fsdp", "train.steps=1"]
    words = jobs.arguments("vlm", tmp_path / "run", corpus / "shards", *overrides)
    jobs.Job(tmp_path, words, 2, partial(note_collectives, tmp_path)).wait()
    names = json.loads((tmp_path / "collectives.json").read_text())
    assert any("allgather" in name for name in names)
    assert [name for name in names if "coalesced" in name] == []
