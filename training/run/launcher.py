"""What `accelerate launch` asked for arrives in the environment. It is honoured or refused by name."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..errors import RunError
from ..settings import TrainConfig

NVIDIA_DEVICES = Path("/dev")
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")

# variable: (the launcher's name for it, values that are fine, what to do instead)
_REFUSED = {
    "ACCELERATE_USE_DEEPSPEED": ("DeepSpeed", ("false",), "use train.parallel=fsdp"),
    "ACCELERATE_USE_MEGATRON_LM": ("Megatron-LM", ("false",), "use train.parallel=fsdp"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("parallelism_config", ("false",), "use train.shard_size"),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", ("no",), "use model.compile=true"),
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", ("no", "bf16", "fp16"), "use bf16 or fp16"),
}
_REFUSED_WITH_FSDP = {
    "FSDP_VERSION": ("fsdp_version", ("2",), "set fsdp_version: 2"),
    "FSDP_RESHARD_AFTER_FORWARD": ("fsdp_reshard_after_forward", ("true", "false"), "use true or false"),
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", ("false",), "shard over more processes"),
    "FSDP_ACTIVATION_CHECKPOINTING": (
        "fsdp_activation_checkpointing",
        ("false",),
        "use model.activation_checkpointing",
    ),
    "FSDP_AUTO_WRAP_POLICY": ("fsdp_auto_wrap_policy", ("transformer_based_wrap",), "the model names its blocks"),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": ("fsdp_transformer_layer_cls_to_wrap", (), "the model names its blocks"),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", (), "the model names its blocks"),
    "FSDP_STATE_DICT_TYPE": ("fsdp_state_dict_type", ("sharded_state_dict",), "the export holds the full weights"),
    "FSDP_FORWARD_PREFETCH": ("fsdp_forward_prefetch", ("false",), "FSDP2 prefetches by itself"),
}


@dataclass(frozen=True)
class Layout:
    """The launcher's wishes and the config's, agreed."""

    parallel: str = "ddp"
    precision: str = "fp32"
    shard_size: int | None = None
    reshard_after_forward: bool = True


def agree_with_launcher(train: TrainConfig, world_size: int) -> Layout:
    fsdp = _env("ACCELERATE_USE_FSDP") == "true"
    for variable, (name, fine, advice) in {**_REFUSED, **(_REFUSED_WITH_FSDP if fsdp else {})}.items():
        if _env(variable) not in ("", *fine):
            raise RunError(f"the launcher asks for {name} ({_env(variable)}), which is not supported: {advice}")
    micro_batches = train.global_batch_size // train.micro_batch_size
    if micro_batches % world_size:
        raise RunError(
            f"{world_size} processes cannot share the {micro_batches} micro-batches of a step: "
            + _batch_sizes_for(world_size, train)
        )
    accumulation = _env("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    if accumulation not in ("", str(micro_batches // world_size)):
        raise RunError(
            f"the launcher asks for gradient_accumulation_steps {accumulation}, but train.global_batch_size "
            f"gives {micro_batches // world_size}: remove it from the launcher"
        )
    parallel = _agree("train.parallel", train.parallel, "fsdp" if fsdp else None) or "ddp"
    precision = _agree("train.precision", train.precision, launcher_precision())
    if train.shard_size and (parallel != "fsdp" or world_size % train.shard_size):
        raise RunError(f"train.shard_size needs train.parallel=fsdp and must divide the {world_size} processes")
    return Layout(parallel, precision or "fp32", train.shard_size, _env("FSDP_RESHARD_AFTER_FORWARD") != "false")


def _batch_sizes_for(world_size: int, train: TrainConfig) -> str:
    unit = train.micro_batch_size * world_size
    advice = f"make train.global_batch_size a multiple of {unit}, such as {-(-train.global_batch_size // unit) * unit}"
    if train.global_batch_size % world_size:
        return f"{advice}, or change train.micro_batch_size too"
    fitting = math.gcd(train.global_batch_size // world_size, train.micro_batch_size)
    return f"{advice}, or keep the global batch with train.micro_batch_size={fitting}"


def runs_on_cpu() -> bool:
    """True where the CPU was asked for or is all there is. GPUs that CUDA cannot use are an error."""
    if _env("ACCELERATE_USE_CPU") in ("true", "1") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return True
    if torch.cuda.is_available():
        return False
    devices = sorted(path.name for path in NVIDIA_DEVICES.glob("nvidia[0-9]*"))
    if not devices:
        return True
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        reason = str(error)
    else:
        reason = "CUDA sees no device"
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    raise RunError(
        f"this machine has NVIDIA GPUs ({', '.join(devices)}), but CUDA does not start, so the run would be on CPUs. "
        f"The NVIDIA driver is {_driver_version()}, and torch {torch.__version__} is {build} "
        "(CUDA 13 needs driver 580, CUDA 12 driver 525). Install a torch that fits the driver, or update the driver. "
        f"To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=-1. PyTorch says: {reason}"
    )


def _driver_version() -> str:
    try:
        version = re.search(r"\d{3,}\.\d+(\.\d+)?", NVIDIA_DRIVER.read_text())
    except OSError:
        return "not loaded"
    return f"version {version[0]}" if version else "of an unknown version"


def refuse_lost_processes(world_size: int) -> None:
    """`accelerate launch --cpu --num_processes 2` starts one process, and only MASTER_PORT betrays it."""
    if int(os.environ.get("WORLD_SIZE", world_size)) != world_size:
        raise RunError(f"{os.environ['WORLD_SIZE']} processes were launched, but this one sees {world_size}")
    if world_size > 1 or "WORLD_SIZE" in os.environ or not {"ACCELERATE_USE_CPU", "MASTER_PORT"} <= set(os.environ):
        return
    try:
        inherited = "MASTER_PORT" in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return
    if not inherited:
        raise RunError(
            "the launcher asks for num_processes above 1 but started one process: "
            "use --multi_gpu, or configs/accelerate/cpu_2.yaml on a CPU"
        )


def launcher_precision() -> str | None:
    """None where the launcher has no wish: its `no` is also its default."""
    asked = _env("ACCELERATE_MIXED_PRECISION")
    return asked if asked in ("bf16", "fp16") else None


def under_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _env(variable: str) -> str:
    return os.environ.get(variable, "").lower()


def _agree(key: str, configured: str | None, launched: str | None) -> str | None:
    if configured and launched and configured != launched:
        raise RunError(
            f"the launcher asks for {launched} but {key} is {configured}: make them agree, or set {key}=null"
        )
    return configured or launched
