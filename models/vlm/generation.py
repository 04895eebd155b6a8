"""Answers to a batch's prompts, through the stock model's own `generate`."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

from ..task import Batch
from .scores import split_reasoning

if TYPE_CHECKING:
    from .task import VLMTask


class Answer(str):
    """The text of an answer without its reasoning. It is a `str`, since most callers want only that."""

    reasoning: str
    cut_off: bool  # it reached the token limit before its end token

    def __new__(cls, text: str, cut_off: bool = False) -> Self:
        reasoning, final = split_reasoning(text)
        answer = super().__new__(cls, final)
        answer.reasoning, answer.cut_off = reasoning, cut_off
        return answer


def generate(task: "VLMTask", batch: Batch, temperature: float = 0, top_p: float = 1, top_k: int = 0) -> list[str]:
    """An `Answer` to each prompt: greedy at temperature 0, and otherwise sampled with torch's global generator."""
    sampling: dict[str, Any] = {"do_sample": temperature > 0}
    if temperature:
        sampling |= {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    with task.stock_attention():
        inputs = task.prompt_inputs(batch)
        output = task.model.generate(
            **inputs,
            **sampling,
            max_new_tokens=task.metrics.max_new_tokens,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=task.stop_id,
            pad_token_id=task.pad_id,
            use_cache=True,
            synced_gpus=task.is_sharded,  # under FSDP all ranks must take the same number of steps
        )
    new_tokens = output[:, inputs["input_ids"].shape[1] :] if "input_ids" in inputs else output
    host = batch["host"]
    return [
        Answer(decode_answer(task, prompt, ids, host["control_ids"]), cut_off=task.stop_id not in ids)
        for prompt, ids in zip(host["prompt_ids"], new_tokens.tolist(), strict=True)
    ]


def decode_answer(task: "VLMTask", prompt: list[int], ids: list[int], control_ids: Collection[int] = ()) -> str:
    """The text of the tokens generated after `prompt`. Tokens that mark turns and media go; box tokens stay.

    A thinking block that the prompt opened is opened in the text too.
    """
    tokenizer = task.processor.tokenizer
    ids = ids[: ids.index(task.stop_id)] if task.stop_id in ids else ids
    text = tokenizer.decode([token for token in ids if token not in control_ids], skip_special_tokens=False).strip()
    if task.config.template:
        text = text.removesuffix(task.config.template.turn_end.strip()).strip()
    return f"<think>\n{text}" if tokenizer.decode(prompt[-16:]).rstrip().endswith("<think>") else text
