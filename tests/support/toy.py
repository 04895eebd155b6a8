"""A small job with a frozen teacher, no `parts` and no export, as a fork would write it."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import nn

from data import DataConfig, Recipe, Stream
from models import Task, Term, frozen
from training import Job, RunConfig
from training.optimizers import optimizer_kind

from . import jobs


@optimizer_kind
def sgd(groups, config):
    return torch.optim.SGD(groups, momentum=config.momentum)


@dataclass
class ToyModel:
    poisoned_step: int = 0  # The step whose loss is not finite, on the last rank only.


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "toy"

    data: DataConfig = field(default_factory=DataConfig)
    model: ToyModel = field(default_factory=ToyModel)


class Letters(Recipe):
    def examples(self, sample, rng, train):
        return [{"ids": torch.tensor(list(sample.captions()[0].encode().ljust(12)[:12]))}]

    def collate(self, examples):
        return {"ids": torch.stack([example["ids"] for example in examples])}


def layers(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(15, 15), nn.Tanh(), nn.Dropout(0.2)) for _ in range(count)))


class Toy(Task):
    """A width of 15 gives two ranks unequal shards."""

    def __init__(self, poisoned_step=0):
        super().__init__()
        self.poisoned_step = poisoned_step
        self.embed, self.layers, self.norm = nn.Embedding(256, 15), layers(3), nn.LayerNorm(15)
        teacher = layers(2)
        self.teacher = frozen(teacher, blocks=teacher)

    def blocks(self):
        return list(self.layers)

    def before_step(self, batch):
        """Draws targets through sharded blocks, and counts a unit that the recipe does not know."""
        clean = self.teacher(self.embed(batch["ids"]))
        kept = torch.rand(batch["ids"].shape) < 0.7
        targets = clean + 0.1 * torch.randn_like(clean)
        return batch | {"targets": targets, "kept": kept, "counts": batch["counts"] | {"kept": kept.sum(1).tolist()}}

    def forward(self, batch):
        assert not self.teacher.training
        judged = self.teacher(self.norm(self.layers(self.embed(batch["ids"]))))  # gradients flow through the helper
        errors = ((judged - batch["targets"]).square().sum(2) * batch["kept"]).sum(1)
        last_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
        if self.training and self.step == self.poisoned_step and last_rank:
            errors = errors * float("inf")
        spaces = Term.metric((batch["ids"] == ord(" ")).sum(1))
        return {"error": Term.of_samples(errors, per="kept"), "spaces": spaces}

    def flops(self, batch):
        return 1e9 * len(batch["ids"])


JOB = Job("toy", Config, lambda config: Letters(), lambda config, recipe: Toy(config.model.poisoned_step), Stream)
main = JOB.train


def arguments(folder, source, *overrides):
    """For jobs.run and jobs.Job. The config file is written beside the run's folder."""
    config = folder.with_suffix(".yaml")
    config.write_text(
        f"task: toy\noutput_dir: {folder}\ndata: {{train: [{source}], num_workers: 0}}\n"
        "train: {steps: 6, global_batch_size: 8, micro_batch_size: 2}\n"
        "optimizer: {lr: 0.01, schedule: constant, eps: 1.0e-4}\nlog: {every: 1}\ncheckpoint: {every: 2, keep: 9}\n"
    )
    return [__name__, str(config), *overrides]


def train(folder, source, *overrides, ranks=1, before=None):
    words = arguments(folder, source, *overrides)
    if ranks > 1:
        jobs.Job(folder.with_suffix(".logs"), words, ranks, before).wait()
    else:
        jobs.run(*words)
    return jobs.metrics(folder)
