"""The masked language model's losses and validation."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from ..loading import load_exactly, read_safetensors
from ..pictures import draw_sheet
from ..task import Batch, ModelError, Record, Task, Term, shown
from .build import load_mlm, save_image_bert
from .metrics import accuracies, recall, score_each
from .network import ImageBert
from .settings import MLMLoss

_EMBEDDING = 256


class _Outputs(NamedTuple):
    """What validation needs of a forward pass, beside its terms."""

    losses: torch.Tensor  # (B,), each sample's sum
    predictions: torch.Tensor  # the best guess at each target
    embeddings: torch.Tensor | None  # (2, B, E), of the pictures and of the texts; with the contrastive loss


class MLMTask(Task):
    training_only = ("heads",)  # an edit of a loss weight may add or remove them on a resume

    def __init__(self, model: ImageBert, tokenizer: Any, loss: MLMLoss) -> None:
        super().__init__()
        if model.vision is None and (loss.contrastive_weight or loss.word_in_image_weight):
            raise ModelError("loss.contrastive_weight and loss.word_in_image_weight need model.vision")
        self.model, self.tokenizer, self.loss = model, tokenizer, loss
        width = model.bert.config.hidden_size
        self.heads = nn.Module()
        if loss.contrastive_weight:
            self.heads.image, self.heads.text = (nn.Linear(width, _EMBEDDING, bias=False) for _ in range(2))
            self.heads.log_scale = nn.Parameter(torch.tensor([math.log(1 / 0.07)]))
        if loss.word_in_image_weight:
            self.heads.word = nn.Linear(width, width)

    def forward(self, batch: Batch) -> dict[str, Term]:
        return self._terms(batch)[0]

    def part_of(self, parameter: str) -> str:
        if parameter.startswith("model.bert."):
            return "language"
        return "vision" if ".backbone." in parameter else "connector"

    def base_model(self) -> str | None:
        return self.model.bert.name_or_path or None

    def blocks(self) -> list[nn.Module]:
        vision = [self.model.vision.backbone] if self.model.vision else []
        return [*vision, *self.model.cross.values(), *self.model.bert.bert.encoder.layer]

    def _terms(self, batch: Batch) -> tuple[dict[str, Term], _Outputs]:
        vision = self.model.vision
        picture = vision(vision.prepare(batch["images"], batch.get("angles"))) if vision else None
        losses, predictions = self._predict(batch, picture)
        terms = {"mlm": Term.of_samples(losses, per="targets")}
        pair = None
        if picture is not None and self.loss.contrastive_weight:
            text = self.model.read(batch["clean_ids"], batch["attention_mask"], None)[:, 0]
            heads: Any = self.heads
            pair = F.normalize(torch.stack([heads.image(picture.mean(1)), heads.text(text)]).float(), dim=-1)
            terms["contrastive"] = Term.of_samples(self._contrast(pair, heads.log_scale), self.loss.contrastive_weight)
        if picture is not None and self.loss.word_in_image_weight:
            terms["word_in_image"] = Term.of_samples(
                self._find_words(batch, picture), self.loss.word_in_image_weight, "text_tokens"
            )
        return terms, _Outputs(losses, predictions, pair)

    def _predict(self, batch: Batch, picture: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Each sample's summed loss, (B,), and the best guess at each target. Only targets get logits."""
        hidden, targets = self.model.read(batch["masked_ids"], batch["attention_mask"], picture), batch["targets"]
        logits = self.model.bert.cls(hidden.flatten(0, 1).index_select(0, targets)).float()
        losses = F.cross_entropy(logits, batch["labels"].flatten()[targets], reduction="none")
        return losses.new_zeros(len(hidden)).index_add(0, targets // hidden.shape[1], losses), logits.argmax(1)

    def _contrast(self, pair: torch.Tensor, log_scale: torch.Tensor) -> torch.Tensor:
        """`pair` is (2, B, E): the pictures, then the texts."""
        everyone, first = pair, 0
        if self.training and dist.is_initialized():
            everyone, first = _GatherWithGradient.apply(pair), dist.get_rank() * pair.shape[1]
        logits = (pair @ everyone.flip(0).mT).float() * log_scale.exp().clamp(max=100)
        return -logits.log_softmax(-1).diagonal(first, 1, 2).mean(0)

    def _find_words(self, batch: Batch, picture: torch.Tensor) -> torch.Tensor:
        """A word scores by its best match anywhere in the picture, against the words whose embeddings lie closest."""
        ids, table = batch["clean_ids"], F.normalize(self.model.bert.get_input_embeddings().weight, dim=-1)
        with torch.no_grad():
            closeness = table[ids] @ table.T  # (B, T, vocabulary)
            closeness.scatter_(2, ids[:, None].expand(-1, ids.shape[1], -1), -math.inf)  # words that are there too
            near = closeness.topk(min(self.loss.word_neighbours, len(table)), dim=-1)
        candidates = F.embedding(torch.cat([ids[..., None], near.indices], dim=-1), table)  # (B, T, 1 + K, width)
        heads: Any = self.heads
        scores = torch.einsum("btkw,bpw->btkp", candidates, heads.word(picture)).float().logsumexp(-1)
        scores = scores.masked_fill(F.pad(near.values.isinf(), (1, 0)), -math.inf)
        return (-scores.log_softmax(-1)[..., 0] * (batch["word_ids"] >= 0)).sum(1)

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        terms, outputs = self._terms(batch)
        record: Record = {"scores": score_each(batch, outputs.losses, outputs.predictions)}
        if self.model.vision:
            # Under FSDP every rank must make this second pass, whether or not its source has other pictures.
            others = batch["other_images" if "other_images" in batch else "images"]
            scores = score_each(batch, *self._predict(batch, self.model.vision(self.model.vision.prepare(others))))
            record["shuffled_scores"] = scores[(others != batch["images"]).flatten(1).any(1).cpu()]
        if outputs.embeddings is not None:
            record["embeddings"], record["keys"] = outputs.embeddings.cpu(), batch["keys"]
        if generate:
            filled = batch["masked_ids"].flatten().index_put((batch["targets"],), outputs.predictions)
            rows = filled.view_as(batch["labels"])
            record["pictures"] = [self._cell(batch, rows, row) for row in range(len(rows))]
        return terms, record

    def _cell(self, batch: Batch, filled: torch.Tensor, row: int) -> tuple[Any, list[str]]:
        masked, guess = (
            self.tokenizer.decode(ids[row][batch["attention_mask"][row]][1:-1]) for ids in (batch["masked_ids"], filled)
        )
        picture = batch["images"][row].permute(1, 2, 0).cpu().numpy() if "images" in batch else None
        return picture, [f"input: {masked}", f"model: {guess}", f"truth: {batch['texts'][row]}"]

    def summarize(self, records: list[Record]) -> dict[str, float]:
        figures = accuracies(torch.cat([record["scores"] for record in records]))
        if self.model.vision:
            shuffled = accuracies(torch.cat([record["shuffled_scores"] for record in records]))
            figures |= {f"{name}_shuffled": value for name, value in shuffled.items()}
        if self.loss.contrastive_weight:
            embeddings = torch.cat([record["embeddings"] for record in records], dim=1)
            figures |= recall(embeddings, [key for record in records for key in record["keys"]])
        return figures

    def draw(self, records: list[Record], path: Path) -> None:
        draw_sheet(shown(records, "pictures"), path)

    def export(self, folder: Path) -> None:
        save_image_bert(self.model, self.tokenizer, folder)
        if heads := self.heads.state_dict():
            save_file(heads, folder / "heads.safetensors")

    def load_export(self, path: str) -> None:
        model, tokenizer = load_mlm(path)
        if tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ModelError(f"{path} has another vocabulary: point model.tokenizer at the export's")
        load_exactly(
            self.model if model.vision else self.model.bert, (model if model.vision else model.bert).state_dict(), path
        )
        self.load_heads(Path(path))

    def load_heads(self, export: Path) -> None:
        """A loss that the export was not trained with keeps its new head."""
        if (export / "heads.safetensors").exists():
            self.heads.load_state_dict(read_safetensors(export / "heads.safetensors"), strict=False)

    def usage(self) -> str:
        if self.model.vision:
            return (
                "from triptych.models import load_mlm\n\nmodel, tokenizer = load_mlm(FOLDER)\n"
                "logits = model(input_ids, attention_mask, images)"
            )
        return "from transformers import BertForMaskedLM\n\nmodel = BertForMaskedLM.from_pretrained(FOLDER)"


class _GatherWithGradient(torch.autograd.Function):
    """(2, B, E) from each rank to (2, ranks * B, E). A rank's rows get the gradients of every rank's loss."""

    @staticmethod
    def forward(_: Any, mine: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, mine.contiguous())
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
