"""Answers to a batch's prompts, through the stock model's own `generate`."""

from typing import TYPE_CHECKING

from ..task import Batch
from .attention import stock_attention
from .rows import padded_inputs

if TYPE_CHECKING:
    from .task import VLMTask


def generate(task: "VLMTask", batch: Batch) -> list[str]:
    """Greedy answers to each sample's last question."""
    host = batch["host"]
    prompts = [
        row[:length]
        for row, length in zip(host["input_ids"].split(host["lengths"]), host["prompt_length"], strict=True)
    ]
    with stock_attention(
        *{id(m.config): m.config for m in task.model.modules() if hasattr(m, "_no_split_modules")}.values()
    ):
        inputs = padded_inputs(task.model, prompts, host, task._normalised(batch["media"]), task.pad_id, "left")
        output = task.model.generate(
            **inputs,
            max_new_tokens=task.metrics.max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=task.stop_id,
            pad_token_id=task.pad_id,
            use_cache=True,
            synced_gpus=hasattr(task, "unshard"),  # under FSDP all ranks must take the same number of steps
        )
    answers = output[:, inputs["input_ids"].shape[1] :] if "input_ids" in inputs else output
    ending = getattr(task.config.template, "turn_end", "").strip()
    return [
        text.strip().removesuffix(ending).strip()
        for text in task.processor.tokenizer.batch_decode(answers, skip_special_tokens=True)
    ]
