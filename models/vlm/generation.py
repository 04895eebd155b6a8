"""Answers to a batch's prompts, through the stock model's own `generate`."""

from typing import TYPE_CHECKING

from ..task import Batch

if TYPE_CHECKING:
    from .task import VLMTask


def generate(task: "VLMTask", batch: Batch) -> list[str]:
    """Greedy answers to each sample's last question."""
    with task.stock_attention():
        inputs = task.prompt_inputs(batch)
        output = task.model.generate(
            **inputs,
            max_new_tokens=task.metrics.max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=task.stop_id,
            pad_token_id=task.pad_id,
            use_cache=True,
            synced_gpus=task.is_sharded,  # under FSDP all ranks must take the same number of steps
        )
    answers = output[:, inputs["input_ids"].shape[1] :] if "input_ids" in inputs else output
    prompts = [prompt.tolist() for prompt in task.prompts(batch)]
    return [decode_answer(task, prompt, ids) for prompt, ids in zip(prompts, answers.tolist(), strict=True)]


def decode_answer(task: "VLMTask", prompt: list[int], ids: list[int]) -> str:
    """The text of the tokens that were generated after `prompt`."""
    ending = getattr(task.config.template, "turn_end", "").strip()
    return task.processor.tokenizer.decode(ids, skip_special_tokens=True).strip().removesuffix(ending).strip()
