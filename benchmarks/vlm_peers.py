"""The usual ways to train a VLM: a transformers loop on padded rows with full logits, and TRL's SFTTrainer."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from .inputs import messages_of
from .timing import DEVICE

LEARNING_RATE, BATCH_SIZE = 1e-4, 8
Row = dict[str, Any]  # image (a path or file), question, answer


class Collator:
    """The stock processor on a batch, with labels on each answer and its end token."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.start, self.end = processor.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
        self.header = len(processor.tokenizer.encode("<|im_start|>assistant\n"))

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        texts = [self.processor.apply_chat_template(messages_of(row["question"], row["answer"])) for row in rows]
        batch = self.processor(
            text=texts,
            images=[Image.open(row["image"]).convert("RGB") for row in rows],
            padding=True,
            return_tensors="pt",
        )
        labels = torch.full_like(batch["input_ids"], -100)
        for ids, wanted in zip(batch["input_ids"], labels, strict=True):
            answer = slice((ids == self.start).nonzero().max() + self.header, (ids == self.end).nonzero().max() + 1)
            wanted[answer] = ids[answer]
        return {**batch, "labels": labels}


def _load(name: str) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(name, attn_implementation="sdpa").to(DEVICE).train()
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_("visual" not in parameter_name or "merger" in parameter_name)
    return model, AutoProcessor.from_pretrained(name)


def stock_loop(name: str, rows: list[Row], precision: str, _: str, step_done: Callable[[float], None]) -> None:
    model, processor = _load(name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
    dataset: Any = rows
    for batch in torch.utils.data.DataLoader(dataset, BATCH_SIZE, collate_fn=Collator(processor)):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = model(**{key: value.to(DEVICE) for key, value in batch.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done(loss.item())


def trl_trainer(name: str, rows: list[Row], precision: str, folder: str, step_done: Callable[[float], None]) -> None:
    """With its activation checkpointing off, which is faster, and the same collator, so that the targets are
    the same.
    """
    from datasets import Dataset
    from transformers.trainer_callback import PrinterCallback
    from trl import SFTConfig, SFTTrainer

    class Turns(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                step_done(float(logs["loss"]))

    model, processor = _load(name)
    settings = SFTConfig(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        bf16=precision == "bf16",
        use_cpu=DEVICE.type == "cpu",
        activation_checkpointing=False,
        max_length=None,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = SFTTrainer(
        model, settings, Collator(processor), Dataset.from_list(rows), processing_class=processor, callbacks=[Turns()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
