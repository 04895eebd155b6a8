"""Puts a model on its devices: alone, under DDP or under FSDP2, by the same code on CPU and GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .protocols import Model
from .ranks import Ranks
from .run.launcher import Layout

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Parallel:
    """`model` keeps its own names and methods; `forward` is what a training step calls."""

    def __init__(self, model: Model, layout: Layout, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.dtype = _DTYPES[layout.precision]
        self.sharded = layout.parallel == "fsdp" and ranks.size > 1
        self.forward: Any = model
        if self.sharded:
            self._shard(layout)
            return
        self._cast(model)
        model.to(ranks.device)
        if ranks.size > 1 and any(parameter.requires_grad for parameter in model.parameters()):
            # Looking for unused parameters lets ranks see different modalities. It also keeps the
            # gradient buckets fixed, so that a resumed run adds floats in the same order.
            self.forward = nn.parallel.DistributedDataParallel(
                model, find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.ranks.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """DDP reduces once a step. FSDP2 reduces each micro-batch, or it would hold whole gradients."""
        return self.forward.no_sync() if more_to_come and self.forward is not self.model else nullcontext()

    def reshard(self) -> None:
        """After forward passes with no backward, FSDP2 still holds gathered weights."""
        if self.sharded:
            for module in (*self.model.blocks(), self.model):
                module.reshard()

    def share_buffers(self) -> None:
        """Give all ranks the main rank's batch-norm statistics."""
        if self.ranks.size > 1:
            for name, buffer in self.model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    dist.broadcast(buffer, src=0)

    def _cast(self, module: nn.Module) -> None:
        """Trained weights are fp32. Frozen ones take the run's precision where the model allows it."""
        light = self.model.half_weights
        for parameter in module.parameters():
            if parameter.is_floating_point() and not hasattr(parameter, "to_local"):
                parameter.data = parameter.data.to(
                    self.dtype if light and not parameter.requires_grad else torch.float32
                )

    def _shard(self, layout: Layout) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        size, group = self.ranks.size, layout.shard_size or self.ranks.size
        shape, names = ((size,), ("shard",)) if group == size else ((size // group, group), ("replicate", "shard"))
        mesh = init_device_mesh(self.ranks.device.type, shape, mesh_dim_names=names)
        gathered = self.dtype if self.model.half_weights and self.dtype != torch.float32 else None
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # Pretrained weights are still memory-mapped here. Each block is read, cast and cut in turn,
        # so no rank holds more than its shards and one block.
        for block in self.model.blocks():
            self._cast(block)
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=layout.reshard_after_forward)
        self._cast(self.model)
        fully_shard(self.model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        register_fsdp_forward_method(self.model, "evaluate")
