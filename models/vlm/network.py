"""A stock VLM on our batches: its hidden states, logits and log-probabilities. task.py adds the loss."""

import logging
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..loading import enable_recomputation
from ..task import Batch, Task
from . import head, internals
from .attention import avoid_cudnn_attention, stock_attention
from .build import load_stock_model
from .families import family_of
from .inputs import Inputs, send
from .lora import add_adapters
from .padded import padded_inputs, run_padded
from .rows import States, run_flat, run_separately
from .settings import VLMConfig
from .trees import Targets, count_answers, targets_of

log = logging.getLogger("triptych")


class Features(NamedTuple):
    """The vision tower's work on a batch. It holds only for this model and these media."""

    model: nn.Module
    media: list[Inputs]
    values: Any


class VLMNetwork(Task):
    half_weights = True
    statistics: torch.Tensor

    def __init__(self, config: VLMConfig, processor: Any, stop_id: int, chunk_tokens: int) -> None:
        """`stop_id` ends an answer in the chat template. Logits exist for `chunk_tokens` targets at a time."""
        super().__init__()
        self.config, self.processor, self.stop_id, self.chunk_tokens = config, processor, stop_id, chunk_tokens
        self.pad_id = stop_id if processor.tokenizer.pad_token_id is None else processor.tokenizer.pad_token_id
        self.initial_random_state = torch.get_rng_state()  # from which new weights are drawn
        self.model = model = load_stock_model(config, processor)
        self.text_config, self.family = model.config.get_text_config(), family_of(model.config)
        self._balance = internals.balance_loss(model)
        image = processor.image_processor
        statistics = 255 * torch.tensor([image.image_mean, image.image_std]).view(2, 3, 1, 1)
        self.register_buffer("statistics", statistics, persistent=False)

        obstacle = self.family.why_not_flat(model.config)
        self.flat = config.flat_rows and not obstacle
        if config.flat_rows and obstacle:
            log.warning("%s trains on padded rows, because %s", model.config.model_type, obstacle)
        avoid_cudnn_attention()
        self.family.prepare(model, self.flat)
        # A list keeps peft's wrapper out of the state.
        self._peft = [add_adapters(model, config.lora, self._stock_part)] if config.lora else []
        if config.activation_checkpointing:
            enable_recomputation(model)
        if config.compile:
            for block in internals.repeated_blocks(model):
                block.compile(dynamic=True)
        self._vision_parameters = [
            (module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_parameters(recurse=False)
            if self.family.part_of(f"{path}.{name}") != "language"
        ]
        model.get_input_embeddings().register_forward_hook(self._involve_vision)

    # What a loss is made of. T counts a batch's tokens, N its targets and A its answers. Each method has a gradient,
    # and runs the model itself unless it is given the batch's `hidden` states.

    def hidden_states(self, batch: Batch) -> States:
        """The last layer's state for each of `host["input_ids"]`, (T, width), and any router logits."""
        host, options = batch["host"], {"output_router_logits": True} if self._balance else {}
        if self.shares_prompts:
            return run_flat(self.model, self.family, host, self._features(batch), share_openings=True, **options)
        media = self.normalised(batch["media"])
        if self.flat:
            return run_separately(self.model, self.family, host, media, **options)
        return run_padded(self.model, self.family, host, media, self.pad_id, self.is_sharded, **options)

    def targets(self, batch: Batch) -> Targets:
        """Each target's label, example and answer, on the host."""
        return targets_of(batch["host"])

    def target_logits(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """(N, vocabulary), in fp32. They all exist at once, which the other methods avoid."""
        return self.logits(self._target_states(batch, hidden)[0])

    def target_log_probs(
        self, batch: Batch, hidden: torch.Tensor | None = None, temperature: float = 1.0
    ) -> torch.Tensor:
        """(N,), in fp32."""
        states, labels = self._target_states(batch, hidden)
        table, chunk = self.model.get_output_embeddings(), self.chunk_tokens
        return head.log_probs(self._scaled(states), labels, table, chunk, self._softcap, temperature)

    def answer_log_probs(self, batch: Batch, hidden: torch.Tensor | None = None, mean: bool = False) -> torch.Tensor:
        """(A,): the sum, or the mean, over each answer's targets. A sample with no branches is one answer."""
        each, answers = self.target_log_probs(batch, hidden), self.targets(batch).answers
        count = count_answers(batch["host"])
        sums = each.new_zeros(count).index_add(0, send(answers, each.device), each)
        return sums / send(answers.bincount(minlength=count).clamp(min=1), each.device) if mean else sums

    def cross_entropy(self, batch: Batch, hidden: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The targets' summed loss, and each one's without a gradient. It is quicker than `target_log_probs`."""
        states, labels = self._target_states(batch, hidden)
        table = self.model.get_output_embeddings()
        return head.cross_entropy(self._scaled(states), labels, table, self.chunk_tokens, self._softcap)

    def sum_by_example(self, batch: Batch, values: torch.Tensor) -> torch.Tensor:
        """One value a target, (N,), to one an example, (B,)."""
        examples = send(self.targets(batch).examples, values.device)
        return values.new_zeros(len(batch["host"]["lengths"])).index_add(0, examples, values)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Any hidden states, (..., width), to fp32 logits."""
        return head.logits_of(self._scaled(states), self.model.get_output_embeddings(), self._softcap)

    def _target_states(self, batch: Batch, hidden: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.hidden_states(batch)[0] if hidden is None else hidden
        targets = self.targets(batch)
        return hidden.index_select(0, send(targets.predictors, hidden.device)), send(targets.labels, hidden.device)

    def _scaled(self, states: torch.Tensor) -> torch.Tensor:
        scale = getattr(self.text_config, "logit_scale", 1) / getattr(self.text_config, "logits_scaling", 1)
        return states if scale == 1 else states * scale

    @property
    def _softcap(self) -> float | None:
        return getattr(self.text_config, "final_logit_softcapping", None)

    # Media

    @property
    def shares_prompts(self) -> bool:
        return self.flat and self.config.share_prompts

    def normalised(self, media: list[Inputs]) -> list[Inputs]:
        """The batch's media on the device, with uint8 pixels as the tower takes them."""

        def prepared(name: str, tensor: torch.Tensor) -> torch.Tensor:
            tensor = send(tensor, self.statistics.device)
            is_raw = name.startswith("pixel_values") and tensor.dtype == torch.uint8
            return self.family.normalised(self.model, tensor, self.statistics) if is_raw else tensor

        return [{name: prepared(name, tensor) for name, tensor in each.items()} for each in media]

    def with_features(self, batch: Batch) -> Batch:
        """The batch with the tower's output, so that further passes of this model over it skip the tower."""
        if not self.shares_prompts:
            return batch
        return batch | {"features": Features(self.model, batch["media"], self._features(batch))}

    def _has_features(self, batch: Batch) -> bool:
        features = batch.get("features")
        return isinstance(features, Features) and features.model is self.model and features.media is batch["media"]

    def _features(self, batch: Batch) -> Any:
        if self._has_features(batch):
            return batch["features"].values
        return self.family.features(self.model, batch["host"], self.normalised(batch["media"]))

    def _involve_vision(self, _: nn.Module, __: Any, embeds: torch.Tensor) -> torch.Tensor:
        """Give every vision weight a gradient, of zero, so that a rank with only text reduces what the others do."""
        if not torch.is_grad_enabled():
            return embeds
        weights = [getattr(module, name) for module, name in self._vision_parameters]
        corners = [weight.flatten()[0].to(embeds.dtype) for weight in weights if weight.requires_grad]
        return embeds + 0 * torch.stack(corners).sum() if corners else embeds

    # Generation

    def prompts(self, batch: Batch) -> list[torch.Tensor]:
        host = batch["host"]
        if "prompt_ids" in host:
            return [torch.tensor(ids) for ids in host["prompt_ids"]]
        rows = host["input_ids"].split(host["lengths"])
        return [row[:length] for row, length in zip(rows, host["prompt_length"], strict=True)]

    def prompt_inputs(self, batch: Batch) -> Inputs:
        """The stock model's inputs for the batch's prompts, padded on the left."""
        reused = self.family.generates_from_features and self._has_features(batch)
        features, media = (batch["features"].values, []) if reused else (None, self.normalised(batch["media"]))
        return padded_inputs(self.model, self.prompts(batch), batch["host"], media, self.pad_id, "left", features)

    def stock_attention(self) -> AbstractContextManager[None]:
        """Inside this, the stock model's own forward and `generate` work."""
        tower = getattr(self.model.base_model, "visual", self.model)
        return stock_attention(self.model.get_decoder().config, tower.config)

    # Parts and sharding

    def part_of(self, parameter: str) -> str:
        """Parameters that a subclass adds beside the model count as the connector's."""
        return self._stock_part(parameter) if parameter.startswith("model.") else "connector"

    def _stock_part(self, name: str) -> str:
        return "lora" if ".lora_" in name else self.family.part_of(name)

    def blocks(self) -> list[nn.Module]:
        # The vision tower stays in the root unit, which is gathered once a micro-batch whatever media a rank has.
        return list(self.model.get_decoder().layers)

    @property
    def is_sharded(self) -> bool:
        """Under FSDP, all ranks must run the decoder equally often."""
        return isinstance(self.blocks()[0], FSDPModule)
