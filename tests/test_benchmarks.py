"""The benchmarks run, and their sides agree. No time is judged here."""

import pytest

from tests.support import jobs

SMALL = ["caption_loader", "collation", "mlm_loader", "mlm_step", "resume", "balance", "validation", "many_files"]


@pytest.mark.parametrize("name", [*SMALL, "vlm_grpo"])
def test_a_benchmark_runs_at_its_small_size(capsys, monkeypatch, tmp_path, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # the benchmarks set their own; this puts ours back
    jobs.run("benchmarks.__main__", name, "--small", "--rounds", 1)
    assert len(capsys.readouterr().out.partition(f"{name}: ")[2].splitlines()) >= 3
