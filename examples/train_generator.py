"""Train a class-conditional autoregressive picture generator on a tokenizer's codes, as LlamaGen and D-AR do.

    accelerate launch examples/train_generator.py configs/generator/demo.yaml

This is a whole job in one file: its config, its task, and what the tools need. They take it as `--job FILE`.
The model is a stock Llama. Its vocabulary is the codes, then the classes, then a null class, and a sequence is
one class followed by a picture's codes.
"""

import math
import os
import subprocess
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.utils import save_image
from transformers import AutoConfig, DynamicCache, LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the repository's root, when this file is run directly

from data import Stream, TokenData, TokenRecipe
from models import (
    EDITABLE,
    FrechetDistances,
    ModelError,
    Task,
    Term,
    TokenizerMetrics,
    VisualTokenizer,
    enable_recomputation,
    from_pretrained,
    frozen,
    load_visual_tokenizer,
)
from training import Job, Request, RunConfig, RunError, Trained, command

Positive = Annotated[int, (1, None)]
Chance = Annotated[float, (0, 1)]
Scale = Annotated[float, (0, None)]


@dataclass
class GeneratorConfig:
    # An export, a run or a .pt file. It may move, since the codes are matched by its fingerprint.
    tokenizer: str = field(default="", metadata=EDITABLE)
    layers: Positive = 12  # Transformer blocks.
    width: Positive = 768  # Their channels.
    heads: Positive = 12  # Their attention heads.
    dropout: Chance = field(default=0.1, metadata=EDITABLE)  # On the embeddings and on both residual branches.
    class_dropout: Chance = field(default=0.1, metadata=EDITABLE)  # How often the null class stands in, for guidance.
    compile: bool = field(default=False, metadata=EDITABLE)  # `torch.compile` on the blocks.
    activation_checkpointing: bool = field(default=False, metadata=EDITABLE)  # Recompute blocks in the backward pass.


@dataclass
class Sampling(TokenizerMetrics):
    guidance: Scale = 2.0  # Logits are null + guidance x (class - null); 1 is off.
    final_guidance: Scale | None = None  # If set, the guidance moves linearly to this along the sequence.
    temperature: Scale = 1.0  # 0 takes the likeliest code.
    top_k: Annotated[int, (0, None)] = 0  # Draw from this many likeliest codes; 0 is all.
    grid_classes: Positive = 10  # Rows of the picture in `samples/`, spread evenly over the classes.
    grid_samples: Positive = 8  # Its columns.


@dataclass
class Preparation:
    tokenizer: str | None = None  # A tokenizer config, which is trained first if `model.tokenizer` has no export.
    pictures: str | None = None  # A source, which is encoded first if `data.train.0.path` has no shards.


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "generator"
    parts: ClassVar[tuple[str, ...]] = ("model",)

    data: TokenData = field(default_factory=TokenData)
    model: GeneratorConfig = field(default_factory=GeneratorConfig)
    metrics: Sampling = field(default_factory=Sampling, metadata=EDITABLE)
    prepare: Preparation = field(default_factory=Preparation, metadata=EDITABLE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model.tokenizer:
            raise RunError("set model.tokenizer to the tokenizer whose codes are to be generated")
        if self.model.width % (2 * self.model.heads):
            raise RunError("model.width must be model.heads times an even number")


def build_llama(config: GeneratorConfig, codes: int, classes: int, length: int) -> LlamaForCausalLM:
    """LlamaGen's network, with plain rotary positions as in D-AR."""
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=codes + classes + 1,
            hidden_size=config.width,
            intermediate_size=256 * math.ceil(8 * config.width / 3 / 256),
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            max_position_embeddings=length + 1,
            rms_norm_eps=1e-5,
            bos_token_id=None,
            eos_token_id=None,
            attn_implementation="sdpa",  # causal with no mask
        )
    )
    nn.init.zeros_(llama.lm_head.weight)
    llama.generation_config.update(do_sample=True, top_k=0, max_new_tokens=length)
    llama.generation_config.suppress_tokens = list(range(codes, codes + classes + 1))

    def dropout(module: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
        return F.dropout(output, config.dropout, module.training)

    # A stock Llama has dropout only on attention weights. Hooks add the rest, and leave no trace in the export.
    for name, module in llama.named_modules():
        if config.dropout and name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.register_forward_hook(dropout)
    if config.activation_checkpointing:
        enable_recomputation(llama)
    if config.compile:
        for layer in llama.model.layers:
            layer.compile()
    return llama


class GeneratorTask(Task):
    trained_on: torch.Tensor
    class_checksum: torch.Tensor

    def __init__(self, config: Config, recipe: TokenRecipe, tokenizer: VisualTokenizer) -> None:
        super().__init__()
        self.config, self.recipe = config, recipe
        self.codes, self.length = tokenizer.codebook_size, math.prod(recipe.grid)
        self.null_class = len(recipe.classes)
        self.llama = build_llama(config.model, self.codes, len(recipe.classes), self.length)
        self.tokenizer, self.frechet = frozen(tokenizer), frozen(FrechetDistances(config.metrics))
        # These are stored with the weights, so a checkpoint notices when its tokenizer or classes have been replaced.
        self.register_buffer("trained_on", torch.tensor(list(recipe.fingerprint.encode())))
        self.register_buffer("class_checksum", torch.tensor(checksum(recipe.classes)))
        self.grid_is_due, self.vocabulary_checked = False, False

    def before_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.vocabulary_checked:  # by now a checkpoint has been loaded
            self.require_own_vocabulary()
            self.vocabulary_checked = True
        return batch

    def forward(self, batch: dict[str, Any]) -> dict[str, Term]:
        codes = batch["codes"] if "codes" in batch else self.tokenizer.encode(batch["images"] / 127.5 - 1)
        codes, classes = codes.flatten(1), batch["labels"]
        if self.training:
            dropped = torch.rand(len(classes), device=classes.device) < self.config.model.class_dropout
            classes = classes.masked_fill(dropped, self.null_class)
        logits = self.logits(torch.cat([self.codes + classes[:, None], codes[:, :-1]], dim=1))
        losses = F.cross_entropy(logits.flatten(0, 1).float(), codes.flatten(), reduction="none").view_as(codes)
        return {
            "codes": Term.of_samples(losses.sum(1), per="tokens"),
            "accuracy": Term.metric(logits.argmax(2) == codes, per="tokens"),
        }

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """The Llama's own forward pass, without its search for packed rows, which is a host-device synchronisation."""
        model = self.llama.model
        hidden = model.embed_tokens(tokens)
        rotary = model.rotary_emb(hidden, torch.arange(self.length, device=tokens.device)[None])
        for layer in model.layers:
            hidden = layer(hidden, position_embeddings=rotary)
        return self.llama.lm_head(model.norm(hidden))

    def blocks(self) -> list[nn.Module]:
        return list(self.llama.model.layers)

    def flops(self, batch: dict[str, Any]) -> float:
        sizes = self.llama.config
        width, layers = sizes.hidden_size, sizes.num_hidden_layers
        weights = width * (layers * (4 * width + 3 * sizes.intermediate_size) + sizes.vocab_size)
        return len(batch["labels"]) * self.length * 6.0 * (weights + layers * width * self.length)

    # Sampling

    @torch.no_grad()
    def sample_codes(self, classes: torch.Tensor) -> torch.Tensor:
        """(B,) class numbers to (B, h, w) codes. With guidance, each sequence runs beside one of the null class."""
        settings = self.config.metrics
        last = settings.guidance if settings.final_guidance is None else settings.final_guidance
        guided = (settings.guidance, last) != (1, 1)
        if guided:
            classes = torch.cat([classes, torch.full_like(classes, self.null_class)])
        tokens, cache, drawn = self.codes + classes[:, None], DynamicCache(), []
        for position in range(self.length):
            output = self.llama(tokens, None, None, cache, use_cache=True)  # by place: its keyword was renamed
            logits = output.logits[:, -1, : self.codes].float()
            if guided:
                scale = settings.guidance + (last - settings.guidance) * position / max(1, self.length - 1)
                of_class, of_null = logits.chunk(2)
                logits = of_null + scale * (of_class - of_null)
            drawn.append(draw_code(logits, settings.temperature, settings.top_k))
            tokens = drawn[-1].repeat(2, 1) if guided else drawn[-1]
        return torch.cat(drawn, dim=1).unflatten(1, self.recipe.grid)

    @torch.no_grad()
    def sample(self, classes: torch.Tensor) -> torch.Tensor:
        """(B,) class numbers to (B, 3, S, S) pictures in [-1, 1]."""
        side, pictures = self.config.data.image_size, []
        for some in classes.split(self.config.eval.batch_size or self.config.train.micro_batch_size):
            noise = torch.randn(len(some), 3, side, side, device=some.device)
            pictures.append(self.tokenizer.decode(self.sample_codes(some), noise).float())
        return torch.cat(pictures)

    def sample_grid(self, classes: list[int] | None = None) -> torch.Tensor:
        """(classes, samples, 3, S, S), on the host."""
        settings, count = self.config.metrics, len(self.recipe.classes)
        rows = min(settings.grid_classes, count)
        numbers = torch.tensor(classes or [row * count // rows for row in range(rows)], device=self.trained_on.device)
        return self.sample(numbers.repeat_interleave(settings.grid_samples)).unflatten(0, (len(numbers), -1)).cpu()

    def require_own_vocabulary(self) -> None:
        if (trained_on := bytes(self.trained_on.tolist()).decode()) != self.recipe.fingerprint:
            raise ModelError(
                f"this generator was trained on the codes of another tokenizer ({trained_on}) "
                f"than model.tokenizer={self.config.model.tokenizer} ({self.recipe.fingerprint})"
            )
        if self.class_checksum != checksum(self.recipe.classes):
            raise ModelError("this generator was trained on other classes, or another order, than data.classes gives")

    # Validation

    def train(self, mode: bool = True) -> Self:
        self.grid_is_due = not mode  # once a validation, in its first batch
        return super().train(mode)

    def evaluate(self, batch: dict[str, Any], generate: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        """Each real picture is matched by one sample of its class, so both sets have the same mix of classes."""
        record: dict[str, Any] = {"features": {}}
        if self.frechet.enabled:
            if "images" not in batch:
                raise ModelError("a Fréchet distance needs real pictures: give them as data.val, not token shards")
            record["features"] = self.frechet.features(self.sample(batch["labels"]), batch["images"] / 127.5 - 1)
        if generate and self.grid_is_due:
            record["grid"], self.grid_is_due = self.sample_grid(), False
        return self.forward(batch), record

    def summarize(self, records: list[dict[str, Any]]) -> dict[str, float]:
        return self.frechet.summarize([record["features"] for record in records])

    def draw(self, records: list[dict[str, Any]], path: Path) -> None:
        save_grid(next(record["grid"] for record in records if "grid" in record), path)

    # The export

    def export(self, folder: Path) -> None:
        self.require_own_vocabulary()
        self.llama.config.classes = self.recipe.classes
        self.llama.config.visual_tokenizer = {
            "path": str(Path(self.config.model.tokenizer).expanduser().absolute()),
            "fingerprint": self.recipe.fingerprint,
            "codebook_size": self.codes,
            "grid": self.recipe.grid,
            "image_size": self.config.data.image_size,
        }
        self.llama.save_pretrained(folder)

    def load_export(self, path: str) -> None:
        stored = from_pretrained(LlamaForCausalLM, path, "init_from", dtype=torch.float32)
        self.trained_on.copy_(torch.tensor(list(described(stored.config, path)["fingerprint"].encode())))
        self.class_checksum.fill_(checksum(stored.config.classes))
        self.require_own_vocabulary()
        if sizes_of(stored.config) != sizes_of(self.llama.config):
            needed = " ".join(f"model.{key}={value}" for key, value in sizes_of(stored.config).items())
            raise ModelError(f"{path} needs {needed}")
        self.llama.load_state_dict(stored.state_dict())

    def usage(self) -> str:
        return (
            "import torch\nfrom transformers import AutoModelForCausalLM\n"
            "from triptych.models import load_visual_tokenizer\n\n"
            "model = AutoModelForCausalLM.from_pretrained(FOLDER)\nabout = model.config.visual_tokenizer\n"
            'first_class = torch.tensor([[about["codebook_size"]]])  # model.config.classes lists them\n'
            'codes = model.generate(first_class)[:, 1:].view(1, *about["grid"])  # with no guidance\n'
            'images = load_visual_tokenizer(about["path"]).decode(codes)'
        )


def draw_code(logits: torch.Tensor, temperature: float, top_k: int) -> torch.Tensor:
    """(B, codes) to (B, 1)."""
    if temperature == 0:
        return logits.argmax(1, keepdim=True)
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    return (logits / temperature).softmax(1).multinomial(1)


def save_grid(grid: torch.Tensor, path: Path) -> None:
    """One row a class."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_image((grid.flatten(0, 1) + 1) / 2, path, nrow=grid.shape[1], pad_value=1)


def checksum(classes: list[str]) -> int:
    return zlib.crc32("\n".join(classes).encode())


def sizes_of(llama: LlamaConfig) -> dict[str, int]:
    return {"layers": llama.num_hidden_layers, "width": llama.hidden_size, "heads": llama.num_attention_heads}


def described(llama_config: Any, path: str) -> dict[str, Any]:
    if not hasattr(llama_config, "visual_tokenizer"):
        raise ModelError(f"{path} is not the export of a generator: its config names no visual tokenizer")
    return llama_config.visual_tokenizer


# The job


def build_recipe(config: Config) -> TokenRecipe:
    tokenizer, side = load_visual_tokenizer(config.model.tokenizer), config.data.image_size
    if side % tokenizer.config.downsampling:
        raise RunError(f"data.image_size must be a multiple of {tokenizer.config.downsampling} for this tokenizer")
    return TokenRecipe(config.data, tokenizer.fingerprint(), tokenizer.config.grid(side), tokenizer.codebook_size)


def build_model(config: Config, recipe: TokenRecipe) -> GeneratorTask:
    return GeneratorTask(config, recipe, load_visual_tokenizer(config.model.tokenizer))


def open_export(job: Job, path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """An export lists its own classes and says where its tokenizer is, so it needs no shards."""
    stored = from_pretrained(AutoConfig, path, "the model")
    about = described(stored, path)
    model = values.get("model", {}) | sizes_of(stored) | {"tokenizer": about["path"]}
    data = values.get("data", {}) | {"classes": stored.classes, "image_size": about["image_size"]}
    trained = job.build(job.config_from(values | {"model": model, "data": data}, overrides))
    trained.model.load_export(path)
    return trained


def generate(trained: Trained, request: Request) -> str:
    """Draw a row for each class in `--prompt "NAME; NUMBER; ..."`, or the validation's grid."""
    if request.media:
        raise RunError('a generator takes no picture: name classes with --prompt "NAME; NAME"')
    recipe, classes = trained.recipe, []
    for word in map(str.strip, request.prompt.split(";") if request.prompt else []):
        number = recipe.class_number(int(word) if word.isdecimal() and word not in recipe.classes else word)
        if number is None:
            raise RunError(f"{word!r} is no class. The first ones are: {'; '.join(recipe.classes[:20])}")
        classes.append(number)
    trained.model.require_own_vocabulary()
    torch.manual_seed(trained.config.seed)
    grid, output = trained.model.sample_grid(classes), request.output or Path("samples.png")
    save_grid(grid, output)
    return f"{len(grid)} x {grid.shape[1]} samples in {output}"


JOB = Job(Path(__file__).stem, Config, build_recipe, build_model, Stream, open_export=open_export, generate=generate)


def prepare(config: Config) -> None:
    """Run the commands that make the tokenizer and the shards, where the config asks for it and they are missing."""
    tokenizer, commands = config.model.tokenizer, []
    if config.prepare.tokenizer and not Path(tokenizer, "export").expanduser().is_dir():
        commands.append(["train_tokenizer", config.prepare.tokenizer, f"output_dir={tokenizer}"])
    shards = str(config.data.train[0].path) if config.data.train else None
    if config.prepare.pictures and shards and not any(Path(shards).expanduser().glob("*.tar")):
        side = f"data.image_size={config.data.image_size}"
        commands.append(["tools.encode", tokenizer, config.prepare.pictures, shards, side])
    search_path = os.pathsep.join(sys.path)
    for words in commands:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RunError(f"`prepare` works on one process only. First run: python -m {' '.join(words)}")
        print("first: python -m", *words, file=sys.stderr)
        if subprocess.call([sys.executable, "-P", "-m", *words], env=os.environ | {"PYTHONPATH": search_path}):
            raise RunError(f"{words[0]} did not finish")


def main() -> None:
    prepare(JOB.load_config())
    JOB.train()


if __name__ == "__main__":
    command(main)
