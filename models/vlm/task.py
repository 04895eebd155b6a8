"""The VLM's loss, generation and export. A new loss term goes into `forward`."""

import logging
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..loading import enable_recomputation
from ..task import Batch, ModelError, Record, Task, Term
from .build import load_stock_model
from .export import read_export, write_export
from .generation import generate
from .head import cross_entropy
from .lora import add_adapters
from .predictions import draw_predictions, record_predictions, score_predictions
from .rows import Inputs, is_qwen, normalised, padded_inputs, prepare_flat, run_flat, send, why_not_flat
from .scores.settings import VLMMetrics
from .settings import VLMConfig, VLMLoss

log = logging.getLogger("triptych")


class VLMTask(Task):
    half_weights = True
    statistics: torch.Tensor

    def __init__(self, config: VLMConfig, loss: VLMLoss, metrics: VLMMetrics, processor: Any, stop_id: int) -> None:
        """`stop_id` is the token with which the chat template ends an answer."""
        super().__init__()
        self.config, self.loss, self.metrics, self.processor, self.stop_id = config, loss, metrics, processor, stop_id
        self.model = model = load_stock_model(config, processor)
        self.text_config = model.config.get_text_config()
        self.pad_id = stop_id if processor.tokenizer.pad_token_id is None else processor.tokenizer.pad_token_id
        self._balance = getattr(sys.modules[type(model.get_decoder()).__module__], "load_balancing_loss_func", None)
        if loss.router_weight is not None and not self._balance:
            raise ModelError(f"loss.router_weight is set, but {model.config.model_type} has no router")
        image = processor.image_processor
        self.register_buffer(
            "statistics", 255 * torch.tensor([image.image_mean, image.image_std]).view(2, 3, 1, 1), persistent=False
        )

        obstacle = why_not_flat(model.config)
        self.flat = config.flat_rows and not obstacle
        if self.flat:
            prepare_flat(model)
        elif config.flat_rows:
            log.warning("%s trains on padded rows, because %s", model.config.model_type, obstacle)
        self._peft = (
            [add_adapters(model, config.lora, self._stock_part)] if config.lora else []
        )  # a list keeps it out of the state
        if config.activation_checkpointing:
            enable_recomputation(model)
        if config.compile:
            for block in model.modules():
                if type(block).__name__ in model._no_split_modules:
                    block.compile(dynamic=True)
        self._seeing = [
            (module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_parameters(recurse=False)
            if self._stock_part(f"{path}.{name}".replace(".lora_", ".")) != "language"
        ]
        model.get_input_embeddings().register_forward_hook(self._involve_vision)

    def forward(self, batch: Batch) -> dict[str, Term]:
        hidden, router_logits = self.hidden_states(batch)  # (T, width), the samples end to end
        host, device = batch["host"], hidden.device
        targets = (host["labels"] >= 0).nonzero()[:, 0]
        states = hidden.index_select(0, send(targets - 1, device))
        if (scale := getattr(self.text_config, "logit_scale", 1) / getattr(self.text_config, "logits_scaling", 1)) != 1:
            states = states * scale
        softcap = getattr(self.text_config, "final_logit_softcapping", None)
        total, each = cross_entropy(
            states,
            send(host["labels"][targets], device),
            self.model.get_output_embeddings(),
            self.loss.chunk_tokens,
            softcap,
        )
        owners = torch.repeat_interleave(torch.tensor(host["lengths"]))[targets]
        terms = {
            "text": Term(
                total,
                "targets",
                per_sample=each.new_zeros(len(host["lengths"])).index_add_(0, send(owners, device), each),
            )
        }
        if self._balance and router_logits:
            balance = self._balance(router_logits, router_logits[0].shape[-1], self.text_config.num_experts_per_tok)
            weight = (
                self.text_config.router_aux_loss_coef if self.loss.router_weight is None else self.loss.router_weight
            )
            terms["router"] = Term(balance * len(hidden), "tokens", weight)
        return terms | self.extra_terms(batch, hidden)

    def extra_terms(self, batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        """For subclasses: more loss terms from the last hidden states, (T, width), and `batch["rows"]`."""
        return {}

    def hidden_states(self, batch: Batch) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """The last layer's states and any router logits, for real tokens only."""
        host, media = batch["host"], self._normalised(batch["media"])
        options = {"output_router_logits": True} if self._balance else {}
        if self.flat:
            output = run_flat(self.model, batch, media, **options)
            return output.last_hidden_state[0], getattr(output, "router_logits", None) or ()
        inputs = padded_inputs(self.model, host["input_ids"].split(host["lengths"]), host, media, self.pad_id, "right")
        output = self.model.base_model(**inputs, use_cache=False, **options)
        real = inputs["attention_mask"].flatten().bool()
        return output.last_hidden_state.flatten(0, 1)[real], tuple(
            logits[real] for logits in getattr(output, "router_logits", None) or ()
        )

    def generate(self, batch: Batch) -> list[str]:
        """Greedy answers to each sample's last question."""
        return generate(self, batch)

    def part_of(self, parameter: str) -> str:
        """Parameters that a subclass adds beside the model count as the connector's."""
        return self._stock_part(parameter) if parameter.startswith("model.") else "connector"

    def blocks(self) -> list[nn.Module]:
        # The vision tower stays in the root unit, which is gathered once a micro-batch whatever media a rank has.
        return list(self.model.get_decoder().layers)

    @staticmethod
    def _stock_part(name: str) -> str:
        if ".lora_" in name:
            return "lora"
        if re.search("merger|connector|projector|image_newline", name):
            return "connector"
        return "vision" if re.search("visual|vision", name) else "language"

    def _involve_vision(self, _: nn.Module, __: Any, embeds: torch.Tensor) -> torch.Tensor:
        """Give every vision weight a gradient, of zero, so that a rank with only text reduces what the others do."""
        weights = [weight for module, name in self._seeing if (weight := getattr(module, name)).requires_grad]
        if not weights or not torch.is_grad_enabled():
            return embeds
        return embeds + 0 * torch.stack([weight.flatten()[0].to(embeds.dtype) for weight in weights]).sum()

    def _normalised(self, media: list[Inputs]) -> list[Inputs]:
        depth = self.model.config.vision_config.temporal_patch_size if is_qwen(self.model) else None
        return [
            {
                name: normalised(t, self.statistics, depth)
                if name.startswith("pixel_values") and t.dtype == torch.uint8
                else t
                for name, t in each.items()
            }
            for each in media
        ]

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        batch = batch | {
            "host": batch["host"] | {"features": None}
        }  # a place for vision features, so that generation reuses them
        return self.forward(batch), record_predictions(self, batch) if generate else {}

    def summarize(self, records: list[Record]) -> dict[str, float]:
        return score_predictions(self, records)

    def draw(self, records: list[Record], path: Path) -> None:
        draw_predictions(self, records, path)

    def export(self, folder: Path) -> None:
        write_export(self, folder)

    def load_export(self, path: str) -> None:
        read_export(self, path)

    def usage(self) -> str:
        return (
            "from transformers import AutoModelForImageTextToText, AutoProcessor\n\n"
            "model = AutoModelForImageTextToText.from_pretrained(FOLDER)\n"
            "processor = AutoProcessor.from_pretrained(FOLDER)\n"
            "# Give it the system message of `data.system` below, as training did."
        )
