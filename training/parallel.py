"""Puts a model on its devices: alone, under DDP or under FSDP2, by the same code on CPU and GPU."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from .protocols import Batch, Model
from .ranks import Ranks
from .run.launcher import Layout

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that may be sharded, gathered on every rank. Use it in place of `DTensor.full_tensor`.

    That makes a coalesced all-gather, which now and then corrupts the heap under gloo: its worker threads note each
    collective's name in one string, with no lock, and this name is long enough to move that string (torch 2.14).
    """
    if not isinstance(tensor, DTensor):
        return tensor
    *replicas, placement = tensor.placements
    if placement != Shard(0) or not all(replica.is_replicate() for replica in replicas):
        return tensor.full_tensor()  # no layout of FSDP2's weights: a norm, for one, is only all-reduced
    group, mine = tensor.device_mesh.get_group(len(replicas)), tensor.to_local()
    padded = mine.new_zeros(math.ceil(len(tensor) / group.size()), *tensor.shape[1:])  # the last shards may be short
    padded[: len(mine)] = mine
    shards = mine.new_empty(group.size(), *padded.shape)
    dist.all_gather(list(shards), padded, group=group)
    return shards.flatten(0, 1)[: len(tensor)]


class Parallel:
    """`model` keeps its own names and methods; `forward` is what a training step calls."""

    def __init__(self, model: Model, layout: Layout, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.dtype = _DTYPES[layout.precision]
        self.sharded = layout.parallel == "fsdp" and ranks.size > 1
        self.hybrid = self.sharded and layout.shard_size not in (None, ranks.size)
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

    def before_step(self, batch: Batch) -> Batch:
        with torch.no_grad(), self.autocast():
            if self.sharded:  # given the batch itself, FSDP2 would move it to the GPU
                return self.model.call_with_root_gathered(lambda: self.model.before_step(batch))
            return self.model.before_step(batch)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Replicas, under DDP or hybrid sharding, reduce once a step.

        Inside a group of shards FSDP2 reduces each micro-batch, or it would hold whole gradients.
        """
        if self.sharded:
            self.model.set_requires_all_reduce(not more_to_come or not self.hybrid)
        elif more_to_come and self.forward is not self.model:
            return self.forward.no_sync()
        return nullcontext()

    def reshard(self) -> None:
        """After forward passes with no backward, FSDP2 still holds gathered weights."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def share_buffers(self) -> None:
        """Give all ranks the main rank's batch-norm statistics."""
        if self.ranks.size > 1:
            for name, buffer in self.model.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    dist.broadcast(buffer, src=0)

    def _cast(self, module: nn.Module) -> None:
        """Trained weights are fp32. Frozen ones take the run's precision where the model allows it."""
        frozen_dtype = self.dtype if self.model.half_weights else torch.float32
        for parameter in module.parameters():
            if parameter.is_floating_point() and not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                parameter.data = parameter.data.to(dtype).contiguous()  # mapped experts may be transposed views

    def _shard(self, layout: Layout) -> None:
        size, device = self.ranks.size, self.ranks.device.type
        if self.hybrid and layout.shard_size:
            shape = (size // layout.shard_size, layout.shard_size)
            mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(device, (size,), mesh_dim_names=("shard",))
        gathered = self.dtype if self.model.half_weights and self.dtype != torch.float32 else None
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # Most helpers have no backward pass that could use their gathered weights again.
        reshards = dict.fromkeys(self.model.blocks(), layout.reshard_after_forward)
        reshards |= dict.fromkeys(self.model.helper_blocks(), True)
        # Pretrained weights are still memory-mapped here. Each block is read, cast and cut in turn,
        # so no rank holds more than its shards and one block.
        for block, reshard in reshards.items():
            self._cast(block)
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        self._cast(self.model)
        fully_shard(self.model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        self.model.call_with_root_gathered = lambda action: action()
        for method in ("evaluate", "call_with_root_gathered"):
            register_fsdp_forward_method(self.model, method)
