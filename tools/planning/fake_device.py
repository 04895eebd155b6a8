"""A device whose tensors have shapes and no values. The host's tensors stay real, so the code that reads them works.

This file and trial.py hold the planner's uses of PyTorch's private parts.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from training import RunError
from training.parallel import local

aten = torch.ops.aten
# Autocast runs these in fp32 on a GPU, and in 16 bits on a CPU. Their outputs can be most of a network's activations.
_FP32_ON_A_GPU = (
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.rms_norm.default,
    aten.softmax.int,
    aten.log_softmax.int,
    aten.pow.Tensor_Scalar,
    aten.exp.default,
    aten.upsample_nearest2d.default,
)


class Ledger:
    """The bytes of the storages that are alive, and their peak."""

    def __init__(self) -> None:
        self.now = self.peak = self.time_of_peak = 0
        self.sizes: dict[int, int] = {}
        self.births: dict[int, int] = {}
        self._clock = itertools.count(1)

    def note(self, storage: torch.UntypedStorage) -> None:
        key, time = storage._cdata, next(self._clock)
        if key not in self.sizes:
            self.births[key] = time
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        if self.now > self.peak:
            self.peak, self.time_of_peak = self.now, time

    def restart_peak(self) -> None:
        self.peak, self.time_of_peak = self.now, next(self._clock)

    def _forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)
        del self.births[key]


class FakeDevice(TorchDispatchMode):
    """Inside this mode, whatever is made on `device` or sent there is a fake tensor, and `ledger` counts it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.ledger = device, Ledger()
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's shards
        if function is torch.ops.prim.device.default or not self._is_ours(args, kwargs):
            return function(*args, **kwargs)
        result = self.run(function, args, kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self.ledger.note(tensor.untyped_storage())
        return result

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self.fakes:
            return function(*args, **kwargs)

    def _is_ours(self, args: Any, kwargs: Any) -> bool:
        """DTensor works out shapes with fake tensors of its own, which are not on the device."""
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return False
        owners = [value.fake_mode for value in tree_leaves((args, kwargs)) if isinstance(value, FakeTensor)]
        if owners:
            return owners[0] is self.fakes
        wanted = kwargs.get("device")
        return wanted is not None and self.is_this(wanted)

    def is_this(self, device: torch.device) -> bool:
        return device.type == self.device.type

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        with self.fakes:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device)

    def adopt(self, model: nn.Module) -> None:
        """Put fake tensors in the place of a model's own, which may be real or on the meta device. Ties are kept."""
        parameters = {old: nn.Parameter(self.like(old), old.requires_grad) for old in model.parameters()}
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, parameters[parameter])
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, self.like(buffer))
        vars(model)["to"] = lambda device: model  # it is there already, and `Module.to` cannot swap fake tensors


class PlanningDevice(FakeDevice):
    """The device `cpu:0`, beside the host's `cpu`. Autograd refuses fake CUDA tensors on a machine with no driver.

    It lets through what only costs time on a GPU. Indices and masks keep their values, so shapes may depend on them.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu", 0))

    def is_this(self, device: torch.device) -> bool:
        return device == self.device

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Enter the mode. FSDP2 frees gathered weights by resizing their storage, which no mode is told of."""
        resize = torch.UntypedStorage.resize_

        def noted_resize(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            if storage._cdata in self.ledger.sizes:
                self.ledger.note(storage)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", noted_resize),
            torch.library._scoped_library("aten", "IMPL") as library,
            self,
        ):
            for function in _FP32_ON_A_GPU:
                library.impl(function, functools.partial(_in_fp32, function), "AutocastCPU")
            yield

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if _makes_indices(function, args, kwargs):
            return function(*args, **(kwargs | {"device": torch.device("cpu")}))
        if function is aten.index.Tensor:
            args = (args[0], [index for each in args[1] for index in _without_mask(each)])
        args, kwargs = tree_map_only(torch.Tensor, self._on_device, (args, kwargs))
        if function is aten._grouped_mm.default:
            return self._expert_product(*args, **kwargs)
        if function is aten.bincount.default and args[2:]:  # counts of known classes, such as a router's experts
            function, args = aten.new_empty.default, (args[0], [args[2]])
        try:
            result = super().run(function, args, kwargs)
        except DynamicOutputShapeException:
            raise RunError(
                f"this step cannot be planned: the shape of the result of {function} depends on values that the model "
                "computes. Run a few real steps instead, and read peak_memory_gb in metrics.jsonl"
            ) from None
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                tensor.fake_device = self.device
        return result

    def _expert_product(self, left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        """PyTorch works out the shape of a grouped product in bf16 only, though its kernels also take fp32."""
        groups = [len(offs)] if left.ndim == right.ndim == 2 else []
        with self.fakes:
            return torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype, device=self.device)

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.like(tensor)

    def size_of(self, tensors: Any) -> int:
        """The bytes of this rank's share."""
        shares = [local(tensor) for tensor in tensors]
        return sum(share.numel() * share.element_size() for share in shares)


def _in_fp32(function: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):
        args = tree_map_only(
            torch.Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, args
        )
        return function(*args, **kwargs)


def _makes_indices(function: Any, args: Any, kwargs: Any) -> bool:
    if any(isinstance(value, FakeTensor) for value in tree_leaves(args)):
        return False
    if function.overloadpacket is aten.arange:
        return kwargs.get("dtype") in (None, torch.int64, torch.int32) and all(isinstance(end, int) for end in args)
    dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
    return dtype in (torch.int64, torch.int32, torch.bool)


def _without_mask(index: torch.Tensor | None) -> list[Any]:
    """A real mask as positions, whose number gives the result its shape."""
    if index is None or isinstance(index, FakeTensor) or index.dtype != torch.bool:
        return [index]
    return list(index.nonzero(as_tuple=True))
