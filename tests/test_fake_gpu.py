"""The code that only a CUDA device reaches, run on fake CUDA tensors. It shows nothing about numbers or speed."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import fake_gpu, jobs, steps


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc")), reason="needs a CUDA build and a C compiler")
def test_no_step_waits_for_the_gpu_or_mixes_devices_and_a_planted_fault_is_caught(tmp_path):
    command = [sys.executable, "-m", fake_gpu.__name__, tmp_path]
    done = subprocess.run(command, cwd=jobs.ROOT, env=fake_gpu.preloaded(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())

    failures = [f"{name}: {results[name]['error']}" for name in steps.CASES if results[name]["error"]]
    assert not failures, "\n".join(failures)
    for name, (task, *_) in steps.CASES.items():
        expected = {"_fused_adamw_", *(("_varlen_attn", "_varlen_attn_backward") if task == "vlm" else ())}
        assert expected <= set(results[name]["operations"]), name
    assert not any("convolution" in operation for operation in results["sft"]["operations"])

    for name in fake_gpu.FAULTS:
        assert ("devices" if name == "mix_up" else "HostWaits") in (results[name]["error"] or "passed").splitlines()[
            -1
        ], name
