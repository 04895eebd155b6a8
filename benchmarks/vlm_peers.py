"""The usual ways to train a VLM: a transformers loop on padded rows with full logits, and TRL's trainers.

TRL runs with its activation checkpointing off, which is faster, and on the same targets as ours.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback, TrainingArguments

from .inputs import messages_of
from .timing import DEVICE

LEARNING_RATE = 1e-5
GROUP_SIZE, ANSWER_TOKENS = 8, 32  # of GRPO. A random model hardly ever stops, so its answers are of equal length
Row = dict[str, Any]  # image (a path or file) and question; then answer, or chosen and rejected
StepDone = Callable[..., None]  # takes the step's loss and gradient norm, and returns when the next step may start


class Work(NamedTuple):
    model: str
    rows: list[Row]
    batch_size: int
    precision: str
    folder: str


def letter_reward(answer: str) -> float:
    """It differs between sampled answers, and no special token has these letters."""
    return float(sum(map(answer.count, "gwy")))


class Collator:
    """The stock processor on a batch, with labels on each answer and its end token."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.start, self.end = processor.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
        self.header = len(processor.tokenizer.encode("<|im_start|>assistant\n"))

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        texts = [self.processor.apply_chat_template(messages_of(row["question"], row["answer"])) for row in rows]
        images = [Image.open(row["image"]).convert("RGB") for row in rows]
        batch = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for ids, wanted in zip(batch["input_ids"], labels, strict=True):
            answer = slice((ids == self.start).nonzero().max() + self.header, (ids == self.end).nonzero().max() + 1)
            wanted[answer] = ids[answer]
        return {**batch, "labels": labels}


class PairCollator:
    """TRL's own collator. It would also score the line feed after an answer's end token, which is left out here."""

    def __init__(self, processor: Any) -> None:
        from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

        self.collate = DataCollatorForVisionPreference(processor)

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        examples = []
        for row in rows:
            *prompt, chosen = messages_of(row["question"], row["chosen"])
            rejected = messages_of(row["question"], row["rejected"])[-1]
            image = Image.open(row["image"]).convert("RGB")
            examples.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected], "images": [image]})
        batch = self.collate(examples)
        for scored in batch["completion_mask"]:
            scored[scored.nonzero().max()] = 0
        return dict(batch)


def stock_loop(work: Work, step_done: StepDone) -> None:
    model, processor = _load(work.model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
    dataset: Any = work.rows
    for batch in torch.utils.data.DataLoader(dataset, work.batch_size, collate_fn=Collator(processor)):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=work.precision == "bf16"):
            loss = model(**{key: value.to(DEVICE) for key, value in batch.items()}, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done(loss.item(), norm.item())


def trl_sft(work: Work, step_done: StepDone) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, processor = _load(work.model)
    settings = SFTConfig(**_trl_settings(work), max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    trainer = SFTTrainer(model, settings, Collator(processor), Dataset.from_list(work.rows), processing_class=processor)
    _train(trainer, step_done)


def dpo_trainer(work: Work) -> Any:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, processor = _load(work.model)
    return DPOTrainer(
        model,
        ref_model=_load(work.model)[0].eval(),
        args=DPOConfig(**_trl_settings(work), max_length=None),
        data_collator=PairCollator(processor),
        train_dataset=Dataset.from_list(work.rows),
        processing_class=processor,
    )


def trl_dpo(work: Work, step_done: StepDone) -> None:
    _train(dpo_trainer(work), step_done)


def trl_grpo(work: Work, step_done: StepDone) -> None:
    """Seeded as our side is, so both sample the same answers."""
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    class Seeded(GRPOTrainer):
        def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
            torch.manual_seed(self.state.global_step + 1)
            return super()._generate_single_turn(*arguments, **options)

    def letters(completions: list[Any], **_: Any) -> list[float | None]:
        return [letter_reward(turns[0]["content"]) for turns in completions]

    model, processor = _load(work.model)
    processor.tokenizer.padding_side = "left"  # or TRL's token types miss the pictures of all but the longest prompt
    rows = [{"prompt": messages_of(row["question"], "")[:-1], "image": row["image"]} for row in work.rows]
    placeholders = [model.config.image_token_id, model.config.video_token_id]
    settings = GRPOConfig(
        **_trl_settings(work._replace(batch_size=work.batch_size * GROUP_SIZE)),
        num_generations=GROUP_SIZE,
        max_completion_length=ANSWER_TOKENS,
        shuffle_dataset=False,
        generation_kwargs={"suppress_tokens": placeholders},
    )
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(mode="RGB"))
    _train(Seeded(model, letters, settings, dataset, processing_class=processor), step_done)


def _load(name: str) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(name, attn_implementation="sdpa", use_kernels=False)
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_("visual" not in parameter_name or "merger" in parameter_name)
    return model.to(DEVICE).train(), AutoProcessor.from_pretrained(name)


def _trl_settings(work: Work) -> dict[str, Any]:
    is_renamed = "activation_checkpointing" in TrainingArguments.__dataclass_fields__
    recomputation = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    return {
        "output_dir": work.folder,
        "per_device_train_batch_size": work.batch_size,
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "bf16": work.precision == "bf16",
        "use_cpu": DEVICE.type == "cpu",
        recomputation: False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def _train(trainer: Any, step_done: StepDone) -> None:
    from transformers.trainer_callback import PrinterCallback

    class Turns(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                step_done(float(logs["loss"]), float(logs["grad_norm"]))

    trainer.add_callback(Turns())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
