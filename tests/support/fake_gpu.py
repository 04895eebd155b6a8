"""Runs training steps on fake CUDA tensors, on a machine with no GPU: `python -m tests.support.fake_gpu FOLDER`.

The host's tensors stay real. An operation that mixes devices raises, and so does one that would make the host wait
for the GPU. It needs a process of its own, with the library of `preloaded` in place of NVIDIA's driver.
"""

import copy
import ctypes
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves
from transformers.utils import import_utils

from tests.support import steps
from tools.planning.fake_device import FakeDevice
from tools.planning.trial import LoneRank, longest_answers
from training.run.launcher import Layout
from training.step import Stepper

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
# Autograd asks how many GPUs there are, and whether they have a context.
DRIVER = """
int gpus = 0;
signed char _ZN3c104cuda12device_countEv(void) { return gpus; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
"""
# Each is added to the loss of the MLM. All of them work on a CPU.
FAULTS = {
    "item": lambda loss: loss.item(),
    "branch": lambda loss: loss if loss > 0 else 0,
    "mask": lambda loss: loss[None][loss[None] > 0].sum(),
    "copy_to_host": lambda loss: 0 * len(loss[None].cpu()),
    "blocking_copy": lambda loss: torch.ones(2).to(loss.device).sum(),
    "mix_up": lambda loss: (loss[None] * torch.ones(2)).sum(),
}


class HostWaits(RuntimeError):
    pass


class StrictGPU(FakeDevice):
    def __init__(self):
        super().__init__(CUDA)
        self.operations = set()

    def run(self, function, args, kwargs):
        self.operations.add(function.overloadpacket.__name__)
        if reason := _why_it_waits(function, args, kwargs):
            raise HostWaits(f"{function} {reason}")
        try:
            return super().run(function, args, kwargs)
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            raise HostWaits(f"{function} has a result that depends on values on the GPU") from None


def _why_it_waits(function, args, kwargs):
    if function is aten._local_scalar_dense.default:
        return "reads a value from the GPU"
    if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.is_cpu for index in tree_leaves(args[1]) if index is not None) and "has indices on the host"
    if function is aten._to_copy.default:
        source, target, non_blocking = args[0].device, kwargs.get("device", args[0].device), kwargs.get("non_blocking")
    elif function is aten.copy_.default:
        source, target, non_blocking = args[1].device, args[0].device, any(args[2:])
    else:
        return None
    if source.type == "cuda" and target.type == "cpu":
        return "copies to the host"
    return source.type != target.type and not non_blocking and "is a blocking copy"


def preloaded(folder):
    """The environment for this module's process."""
    library = folder / "libcuda.so.1"
    compile_it = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
    subprocess.run(compile_it, input=DRIVER, text=True, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def pretend_to_have_an_h100():
    fake_tensor.FakeTensorMode.avoid_device_init = True
    fake_tensor.init_gpu_context = lambda device: None
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "gpus").value = 8
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.cuda.is_available = lambda: False
    torch.cuda._lazy_init = lambda: None
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.backends.cudnn.enabled = False
    import_utils.is_fake_tensor = lambda _: False  # or transformers would leave out its checks that read values
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.nn.functional.scaled_dot_product_attention = _efficient_attention


def _efficient_attention(query, key, value, attn_mask=None, *_, **__):
    """Choosing a kernel would ask the driver."""
    assert attn_mask is None or attn_mask.is_cuda
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


def take_a_step(config, model, batch):
    """Returns the traceback of a failure, or the operations that ran on the GPU."""
    gpu = StrictGPU()
    try:
        gpu.adopt(model)
        with gpu, longest_answers():
            stepper = Stepper(model, config, Layout(precision=config.train.precision), LoneRank(CUDA), 9)
            stepper.step(2, [batch])
    except Exception:
        return {"error": traceback.format_exc()}
    return {"error": None, "operations": sorted(gpu.operations)}


def with_fault(fault, config, model, batch):
    def faulty(batch):
        terms = type(model).forward(model, batch)
        return terms | {"mlm": terms["mlm"]._replace(sum=terms["mlm"].sum + fault(terms["mlm"].sum))}

    with mock.patch.object(model, "forward", faulty):
        return take_a_step(config, model, batch)


def main():
    folder = Path(sys.argv[1])
    steps.write_sources(folder)
    built = {name: steps.build(name, folder) for name in steps.CASES}
    faulty = {name: copy.deepcopy(built["mlm"]) for name in FAULTS}
    pretend_to_have_an_h100()
    results = {name: take_a_step(*parts) for name, parts in built.items()}
    results |= {name: with_fault(FAULTS[name], *parts) for name, parts in faulty.items()}
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
