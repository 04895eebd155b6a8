"""What the launcher, the machine and Slurm ask of a run is honoured or refused."""

import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from tests.support import jobs
from tools.jobs import open_config
from training import RunError
from training.ranks import Ranks
from training.run import launcher
from training.run.launcher import Layout, agree_with_launcher
from training.settings import TrainConfig

LAYOUTS = {
    "cpu_2": (2, Layout("ddp", "fp32")),
    "one_gpu": (1, Layout("ddp", "bf16")),
    "ddp_8": (8, Layout("ddp", "bf16")),
    "fsdp_8": (8, Layout("fsdp", "bf16")),
    "multi_node": (32, Layout("fsdp", "bf16")),
}
FOR_ONE_GPU = jobs.ROOT / "configs/vlm/qwen3_vl_2b_lora.yaml"
LARGE = sorted({*jobs.ROOT.glob("configs/vlm/*qwen*.yaml"), jobs.ROOT / "configs/vlm/mixture.yaml"} - {FOR_ONE_GPU})


def accelerate(*words):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--main_process_port",
        str(jobs.free_port()),
        *map(str, words),
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")} | {
        "CUDA_VISIBLE_DEVICES": ""
    }
    return subprocess.run(command, cwd=jobs.ROOT, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(("config", "parallel"), [("cpu_2", "ddp"), ("fsdp_8", "fsdp")])
def test_the_real_launcher_s_choice_is_honoured(corpus, tmp_path, config, parallel):
    script, *words = jobs.arguments("tokenizer", tmp_path, corpus / "shards")
    done = accelerate(
        "--config_file", f"configs/accelerate/{config}.yaml", "--num_processes", 2, f"{script}.py", *words
    )
    assert done.returncode == 0, done.stderr
    launched = json.loads((tmp_path / "launches.jsonl").read_text())
    assert (launched["processes"], launched["parallel"], launched["precision"]) == (
        2,
        parallel,
        "bf16" if parallel == "fsdp" else "fp32",
    )


def test_a_launcher_that_starts_one_process_of_two_is_refused(corpus, tmp_path):
    script, *words = jobs.arguments("tokenizer", tmp_path, corpus / "shards")
    done = accelerate("--cpu", "--num_processes", 2, f"{script}.py", *words)
    assert done.returncode and "asks for num_processes above 1 but started one process" in done.stderr


@pytest.mark.parametrize(
    ("environment", "train", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "DeepSpeed"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "mixed_precision"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, {"precision": "bf16"}, "asks for fp16 but train.precision is bf16"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, {}, "fsdp_version"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, {}, "fsdp_offload_params"),
        ({"ACCELERATE_USE_FSDP": "true"}, {"parallel": "ddp"}, "train.parallel"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "3"}, {}, "gradient_accumulation_steps"),
        ({}, {"global_batch_size": 24}, "a multiple of 16, such as 32"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(monkeypatch, environment, train, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RunError, match=message):
        agree_with_launcher(TrainConfig(**train), 2)


@pytest.mark.parametrize("path", sorted(jobs.ROOT.glob("configs/accelerate/*.yaml")), ids=lambda path: path.stem)
def test_every_launcher_config_gives_the_layout_that_it_names(path):
    """Accelerate makes the environment as it would for a launch, and our own code reads it."""
    from accelerate.commands import launch
    from accelerate.utils import prepare_multi_gpu_env, prepare_simple_launcher_cmd_env

    processes, layout = LAYOUTS[path.stem]
    words = ["--config_file", str(path), "--main_process_ip", "127.0.0.1", "--main_process_port", str(jobs.free_port())]
    arguments = launch.launch_command_parser().parse_args([*words, "--machine_rank", "0", "train_vlm.py"])
    arguments = launch._validate_launch_command(arguments)[0]
    environment = prepare_multi_gpu_env(arguments) if processes > 1 else prepare_simple_launcher_cmd_env(arguments)[1]
    with mock.patch.dict(os.environ, environment):
        agreed = agree_with_launcher(TrainConfig(global_batch_size=256), arguments.num_processes)
    assert (arguments.num_processes, agreed) == (processes, layout)


@pytest.mark.parametrize("path", LARGE, ids=lambda path: path.stem)
def test_the_large_configs_suit_8_32_and_64_gpus(path):
    _, config = open_config(str(path), [])
    for gpus in (8, 32, 64):
        assert agree_with_launcher(config.train, gpus).precision == "bf16"
        assert (config.data.lanes or gpus) % gpus == 0
    if "video" in path.stem or path.stem == "mixture":
        assert config.data.pack_tokens


@pytest.mark.parametrize(("gpus", "fitting"), [(32, 4), (64, 2)])
def test_a_batch_too_small_for_the_gpus_is_refused_with_the_micro_batch_that_fits(gpus, fitting):
    path = str(jobs.ROOT / "configs/tokenizer/vq16.yaml")
    with pytest.raises(RunError, match=f"keep the global batch with train.micro_batch_size={fitting}$"):
        agree_with_launcher(open_config(path, [])[1].train, gpus)
    assert agree_with_launcher(open_config(path, [f"train.micro_batch_size={fitting}"])[1].train, gpus)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_gpus_that_cuda_cannot_start_are_refused_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(launcher, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(launcher, "NVIDIA_DRIVER", tmp_path / "version")
    (tmp_path / "nvidiactl").touch()
    assert Ranks().device.type == "cpu"
    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12 2024\n")
    with pytest.raises(RunError, match=r"\(nvidia0\).*driver is version 535\.183\.01"):
        Ranks()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert Ranks().device.type == "cpu"


# Stand-ins for Slurm's commands, which note their arguments. srun runs its command once, as the second node.
SLURM = {
    "scontrol": '[ "$1" = show ] && printf "node1\\nnode2\\n" || echo "scontrol $*" >> calls',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM "$(cat pid)"',
    "srun": 'echo "srun $1" >> calls; while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 exec "$@"',
    "ip": "echo default via 10.0.0.1 dev eth7 proto static",
}
ENDINGS = {
    "finished": "exit 0",
    "failed": "echo 'failed (exitcode: 1) local_rank: 0' >&2; exit 1",
    "stalled": "echo 'failed (exitcode: 75) local_rank: 0' >&2; exit 1",
    "out of time": "trap 'sleep 0.2; echo saved >> calls; exit 1' TERM; echo $$ > pid; while sleep 0.02; do :; done",
}


@pytest.mark.parametrize(
    ("ending", "restarts", "then"),
    [
        ("finished", 0, []),
        ("failed", 0, []),
        ("stalled", 0, ["scontrol requeue 7"]),
        ("stalled", 30, []),
        ("out of time", 30, ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"]),
    ],
)
def test_the_slurm_script_requeues_after_a_save_at_its_time_limit_or_a_stall(tmp_path, ending, restarts, then):
    folder = tmp_path / ".venv/bin"
    folder.mkdir(parents=True)
    accelerate = f'printf "%s|" "$GLOO_SOCKET_IFNAME" "$@" > launched; {ENDINGS[ending]}'
    for name, text in (SLURM | {"accelerate": accelerate}).items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    slurm = {"JOB_ID": 7, "JOB_NODELIST": "node[1-2]", "NNODES": 2, "GPUS_ON_NODE": 4, "CPUS_PER_TASK": 48}
    environment = {f"SLURM_{name}": str(value) for name, value in (slurm | {"RESTART_COUNT": restarts}).items()}
    command = ["bash", jobs.ROOT / "configs/accelerate/slurm.sh", "train_vlm.py", "data.system=Be brief"]
    script = subprocess.Popen(command, cwd=tmp_path, env=environment | {"PATH": f"{folder}:{os.environ['PATH']}"})
    if ending == "out of time":
        while not (tmp_path / "pid").exists() and script.poll() is None:
            time.sleep(0.05)
        script.send_signal(signal.SIGUSR1)
    assert script.wait(60) == (0 if ending == "finished" else 1)
    assert (tmp_path / "calls").read_text().splitlines() == ["srun --cpus-per-task=48", *then]
    launched = (tmp_path / "launched").read_text()
    assert launched.startswith("eth7|launch|") and launched.endswith(
        "--num_processes|8|--machine_rank|1|--main_process_ip|node1|train_vlm.py|data.system=Be brief|"
    )
