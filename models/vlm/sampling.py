"""Samples a group of answers for each prompt. A prompt runs once, and its key-value cache is copied for the group."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ..task import Batch
from .inputs import send
from .internals import cache_name

if TYPE_CHECKING:
    from .task import VLMTask


@torch.no_grad()
def sample_answers(
    task: "VLMTask", batch: Batch, group_size: int, max_new_tokens: int, temperature: float = 1.0
) -> list[list[list[int]]]:
    """For each prompt, the tokens of its answers. An answer that does not end with `task.stop_id` was cut off."""
    model, cache_key = task.model, cache_name(task.model)
    # A placeholder in an answer would stand for a medium that is not there.
    placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    with _generating(task):
        inputs = task.prompt_inputs(batch)
        mask = inputs["attention_mask"]
        positions = _prompt_positions(task, batch, mask.shape[1], mask.device)
        output = model.base_model(**inputs, position_ids=positions, use_cache=True)

        prompt_of = torch.arange(len(mask), device=mask.device).repeat_interleave(group_size)
        cache = output[cache_key]
        cache.reorder_cache(prompt_of)
        hidden, mask = output.last_hidden_state[prompt_of, -1], mask[prompt_of]
        positions = positions[..., prompt_of, -1:]
        finished, columns = torch.zeros_like(prompt_of, dtype=torch.bool), []
        while True:
            logits = task.logits(hidden) / temperature
            logits[:, [token for token in placeholders if token is not None]] = -torch.inf
            tokens = torch.multinomial(logits.softmax(1), 1)
            columns.append(tokens)
            finished |= tokens[:, 0] == task.stop_id
            if len(columns) == max_new_tokens or _on_all_ranks(finished.all(), task.is_sharded):
                break
            mask, positions = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1), positions + 1
            output = model.base_model(
                input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=True, **{cache_key: cache}
            )
            hidden = output.last_hidden_state[:, -1]
    rows = torch.cat(columns, dim=1).tolist()
    answers = [row[: row.index(task.stop_id) + 1] if task.stop_id in row else row for row in rows]
    return [answers[start : start + group_size] for start in range(0, len(answers), group_size)]


def _prompt_positions(task: "VLMTask", batch: Batch, width: int, device: torch.device) -> torch.Tensor:
    """The positions that training gives the prompts, padded on the left: (..., B, width)."""
    prompts = task.prompts(batch)
    lengths = [len(prompt) for prompt in prompts]
    host = {"input_ids": torch.cat(prompts), "lengths": lengths, "media": batch["host"]["media"]}
    flat = task.family.positions(task.model, host)
    rows = [torch.nn.functional.pad(row, (width - row.shape[-1], 0)) for row in flat.split(lengths, dim=-1)]
    return send(torch.cat(rows, dim=-2), device)


def _on_all_ranks(condition: torch.Tensor, sharded: bool) -> bool:
    """Under FSDP each new token gathers the weights, so no rank may stop before the others."""
    if sharded:
        condition = condition.int()
        dist.all_reduce(condition, dist.ReduceOp.MIN)
    return bool(condition)


@contextmanager
def _generating(task: "VLMTask") -> Iterator[None]:
    """No dropout, stock attention, and no compiling: a cache would use up the recompilations that training needs."""
    was_training = task.model.training
    task.model.eval()
    try:
        with task.stock_attention(), torch.compiler.set_stance("force_eager") if task.config.compile else nullcontext():
            yield
    finally:
        task.model.train(was_training)
