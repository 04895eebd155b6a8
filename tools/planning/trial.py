"""One rank's real training step on the fake device, with a model that was built without its weights."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from models.vlm.build import without_weights
from models.vlm.objectives import grpo
from training import Job
from training.parallel import local
from training.protocols import Batch
from training.run.checkpoints import model_tensors
from training.run.launcher import Layout
from training.step import Stepper

from .fake_device import PlanningDevice


class Peak(NamedTuple):
    """What one GPU holds when its memory peaks, in bytes."""

    weights: int
    gradients: int  # with DDP's buckets
    optimizer: int  # with the EMA
    activations: int  # and all else that comes and goes: 16-bit copies, gathered weights, logits

    @property
    def total(self) -> int:
        return sum(self)


class LoneRank(NamedTuple):
    """Stands in for `Ranks`: the first of `size` processes, which all do the same."""

    device: torch.device
    size: int = 1
    rank: int = 0

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size


class Trial:
    def __init__(self, stepper: Stepper, fake: PlanningDevice, replicated: bool) -> None:
        self.stepper, self.fake, self.replicated = stepper, fake, replicated
        self.trained = list(stepper.optimizers.names)
        self._give_gradients()
        stepper.optimizers.step(1.0)  # makes the optimizer's state, which every step but the first starts with

    def peak(self, batch: Batch, accumulates: bool) -> Peak:
        """A late step's peak. If it `accumulates`, `batch` follows other micro-batches, whose gradients are held."""
        model, ledger, optimizers = self.stepper.model, self.fake.ledger, self.stepper.optimizers
        # DDP's reducer takes no fake tensors. It holds a bucket for each gradient at all times; the last backward pass
        # of a step moves the gradients there, and earlier ones keep a second copy.
        buckets = self.fake.size_of(self.trained) if self.replicated and accumulates else 0
        if accumulates or self.replicated:
            self._give_gradients()
        for tensor in (*model.parameters(), *model.buffers()):
            ledger.note(local(tensor).untyped_storage())
        gradients: list[tuple[int, int]] = []  # when each was made, and its bytes
        update = optimizers.step

        def noting_gradients(share: float) -> None:
            for parameter in self.trained:
                if parameter.grad is not None:
                    born = ledger.births[local(parameter.grad).untyped_storage()._cdata]
                    gradients.append((born, self.fake.size_of([parameter.grad])))
            update(share)

        gc.collect()
        ledger.restart_peak()
        with mock.patch.object(optimizers, "step", noting_gradients):
            self.stepper.step(self.stepper.steps, [batch])
        weights = self.fake.size_of([*model.parameters(), *model.buffers()])
        held = sum(size for born, size in gradients if born <= ledger.time_of_peak)
        state = self.fake.size_of(self.stepper.state_tensors().values())
        return Peak(weights, held + buckets, state, ledger.peak - weights - held - state)

    def checkpoint_bytes(self) -> int:
        """Of all ranks together. Frozen weights are left out where the base model can supply them."""
        model, config = self.stepper.model, self.stepper.config
        if model.base_model() and not config.checkpoint.frozen_weights and not config.init_from:
            weights = self.trained
        else:
            weights = list(model_tensors(model).values())
        tensors = [*weights, *self.stepper.state_tensors().values()]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def _give_gradients(self) -> None:
        for parameter in self.trained:
            parameter.grad = torch.zeros_like(parameter)


@contextmanager
def start_trial(job: Job, config: Any, recipe: Any, layout: Layout, gpus: int) -> Iterator[Trial]:
    model = build_without_weights(job, config, recipe)
    fake = PlanningDevice()
    sharded = layout.parallel == "fsdp" and gpus > 1
    with ExitStack() as stack:
        if sharded:
            stack.enter_context(_process_group_of(gpus, fake.device))
        stack.enter_context(longest_answers())
        fake.adopt(model)
        stack.enter_context(fake.counting())
        ranks: Any = LoneRank(fake.device, gpus if sharded else 1)
        # So late a step has every term that starts on the way, such as a GAN's.
        stepper = Stepper(model, config, layout, ranks, steps=config.train.steps or 10**9)
        yield Trial(stepper, fake, replicated=gpus > 1 and not sharded)


def build_without_weights(job: Job, config: Any, recipe: Any) -> Any:
    """Also the pretrained networks of other jobs and of forks, as far as transformers or torchvision load them."""
    from torchvision.models import WeightsEnum
    from transformers import PreTrainedModel

    def from_config(kind: Any, name: str, config: Any = None, output_loading_info: bool = False, **_: Any) -> Any:
        model = kind(config or kind.config_class.from_pretrained(name))
        nothing_loaded = {"missing_keys": set(model.state_dict()), "unexpected_keys": set(), "mismatched_keys": set()}
        return (model, nothing_loaded) if output_loading_info else model

    with (
        torch.device("meta"),
        without_weights(),
        mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_config)),
        mock.patch.object(WeightsEnum, "get_state_dict", lambda *_, **__: {}),
        mock.patch("torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", return_value={}),
        mock.patch.object(torch.nn.Module, "load_state_dict", lambda *_, **__: None),
    ):
        return job.build_model(config, recipe)


@contextmanager
def longest_answers() -> Iterator[None]:
    """Fake logits cannot be sampled, so GRPO is handed answers of `loss.max_new_tokens`."""

    def answers(task: Any, batch: Batch, group_size: int, tokens: int, *_: Any) -> list[list[list[int]]]:
        _hold_the_cache(task, batch, group_size, tokens)
        word = task.processor.tokenizer.encode("a", add_special_tokens=False)[-1]
        return [[[word] * (tokens - 1) + [task.stop_id] for _ in range(group_size)] for _ in batch["keys"]]

    with mock.patch.object(grpo, "sample_answers", answers):
        yield


def _hold_the_cache(task: Any, batch: Batch, group_size: int, tokens: int) -> None:
    """For a moment, the keys and values that sampling holds at its last token. Every answer has its own prompt's."""
    text, table = task.text_config, task.model.get_input_embeddings().weight
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    places = len(batch["keys"]) * group_size * (max(batch["counts"]["tokens"]) + tokens)
    shape = (2, text.num_hidden_layers, places, text.num_key_value_heads, head_size)
    torch.empty(shape, dtype=table.dtype, device=table.device)


@contextmanager
def _process_group_of(size: int, device: torch.device) -> Iterator[None]:
    """A group whose collectives send nothing, and whose device FSDP2 takes to be the fake one."""
    import torch.distributed._tools.fake_collectives  # noqa: F401
    from torch.distributed.fsdp._fully_shard import _fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        with mock.patch.object(_fully_shard, "_get_device_from_mesh", lambda mesh: device):
            yield
    finally:
        dist.destroy_process_group()
