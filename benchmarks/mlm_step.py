"""An MLM training step, against the same model with full logits and padding to the maximum length."""

import copy
from typing import Any

import torch
import torch.nn.functional as F

import train_mlm
from data import Stream
from data.sources.writers import ArrowWriter
from training.config import build_config, read_config
from training.protocols import to_device
from training.ranks import Ranks
from training.run.launcher import Layout
from training.step import Stepper

from .inputs import Inputs
from .timing import DEVICE, interleave, report, require


def bert_base(inputs: Inputs) -> None:
    """bert_base_captions.yaml with random weights: 8 captions, a frozen ViT-B/16, at most 128 tokens"""
    path, rows = inputs.folder / "captions.arrow", inputs.captioned
    with ArrowWriter(path, "train") as writer:
        for index, (data, text) in enumerate(rows):
            writer.write(str(index), data, [text])
    size = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1} if inputs.options.small else {}
    bert = size | {"vocab_size": 30522, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    values = read_config("configs/mlm/bert_base_captions.yaml") | {
        "model": {"text": None, "text_config": bert, "vision": "vit", "vision_config": size}
    }
    config = build_config(
        train_mlm.Config,
        values,
        [
            f"data.train=[{path}]",
            "data.val=[]",
            "data.num_workers=0",
            "optimizer={schedule: constant, warmup_steps: 0, weight_decay: 0}",
        ],
    )
    recipe = train_mlm.build_recipe(config)
    stepper = Stepper(
        train_mlm.build_model(config, recipe), config, Layout(precision=inputs.options.precision), Ranks(), 1
    )
    usual = copy.deepcopy(stepper.model)
    trained = {name: parameter for name, parameter in usual.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [p for name, p in trained.items() if usual.part_of(name) == part], "lr": config.optimizer.rate(part)}
        for part in ("language", "connector")
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
    streams = [Stream(config.data, recipe, seed=0, batch_size=8).batches() for _ in range(2)]
    losses: list[Any] = []

    def padded_step() -> None:
        batch = to_device(next(streams[0]), DEVICE)
        extra = (0, config.data.max_length - batch["labels"].shape[1])
        with stepper.parallel.autocast():
            logits = usual.model(
                F.pad(batch["masked_ids"], extra), F.pad(batch["attention_mask"], extra), batch["images"]
            )
            loss = F.cross_entropy(logits.flatten(0, 1), F.pad(batch["labels"], extra, value=-100).flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    def our_step() -> None:
        losses.append(stepper.step(1, [next(streams[1])])[0].means(stepper.ranks)["loss"])

    seconds = interleave({"padded, full logits": padded_step, "ours": our_step}, inputs.rounds)
    gap = max(abs(theirs - ours) for theirs, ours in zip(losses[::2], losses[1::2], strict=True))
    require(gap < (1e-3 if inputs.options.precision == "fp32" else 5e-2), f"losses {losses}")
    report(seconds)
