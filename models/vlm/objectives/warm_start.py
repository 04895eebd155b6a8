"""GRPO learns nothing until some answers earn a reward. `loss.supervised_steps` first trains on the references."""

from typing import TYPE_CHECKING

import torch

from ...task import Batch, ModelError
from ..inputs import token_kinds
from ..trees import with_answers

if TYPE_CHECKING:
    from ..task import VLMTask

_QUESTION = {"role": "user", "content": [{"type": "text", "text": "?"}]}


def with_reference_answers(task: "VLMTask", batch: Batch) -> Batch:
    """A batch of prompts, each with its first reference as its one answer."""
    groups = []
    for key, references in zip(batch["keys"], batch["host"]["references"], strict=True):
        if not references:
            raise ModelError(f"loss.supervised_steps needs a reference answer, and sample {key!r} has none")
        groups.append([_encode_answer(task, references[0], key)])
    return with_answers(batch, groups)


def _encode_answer(task: "VLMTask", text: str, key: str) -> list[int]:
    """The tokens that the chat template puts after its generation prompt, up to the end of the turn."""
    answer = {"role": "assistant", "content": [{"type": "text", "text": text}]}
    prompt = task.processor.apply_chat_template([_QUESTION], add_generation_prompt=True)
    whole = task.processor.apply_chat_template([_QUESTION, answer])
    ids = task.processor.tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
    has_media = token_kinds(task.model.config, torch.tensor(ids)).any()
    if not whole.startswith(prompt) or ids.count(task.stop_id) != 1 or has_media:
        raise ModelError(
            f"loss.supervised_steps cannot set the answer of sample {key!r} after the template's generation prompt: "
            "train with loss.objective=sft first, and start from its export"
        )
    return ids[: ids.index(task.stop_id) + 1]
