"""What any architecture gets: alignment, perturbation, frozen helpers and editable weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel

from models import ARCHITECTURES, TokenizerLoss, TokenizerMetrics, TokenizerTask, VisualTokenizer, load_visual_tokenizer
from models.tokenizer.architectures import build_tokenizer
from models.tokenizer.perturbation import perturb
from models.tokenizer.settings import AlignmentLoss, Perturbation
from tests.support import jobs, visual
from training import RunError
from training.run.checkpoints import find_checkpoint
from training.run.tensors import stored_shapes


@pytest.mark.parametrize("architecture", ["conv", "dar"])
def test_alignment_is_the_cosine_to_the_teacher_s_patches_and_trains_the_early_decoder(parts, architecture):
    loss = TokenizerLoss(alignment=AlignmentLoss(weight=0.5, teacher=str(parts.dinov2), image_size=28, width=16))
    task = TokenizerTask(visual.small_config(architecture), loss, TokenizerMetrics())
    visual.scrambled(task.tokenizer)
    projected = []
    task.alignment.layers.register_forward_hook(lambda _, __, output: projected.append(output))
    pixels = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    term = task.train()({"images": pixels})["alignment"]
    mean, std = task.teacher.statistics
    seen = (F.interpolate(pixels / 255, (28, 28), mode="bicubic", antialias=True) - mean) / std
    patches = AutoModel.from_pretrained(parts.dinov2)(seen).last_hidden_state[:, 1:]
    torch.testing.assert_close(term.per_sample, 1 - F.cosine_similarity(projected[0], patches, dim=2).mean(1))
    term.sum.backward()
    reached = {task.part_of(name) for name, parameter in task.named_parameters() if parameter.grad is not None}
    assert reached == {"encoder", "decoder", "alignment"} and task.tokenizer.last_layer().grad is None
    assert term.weight == 0.5 and not task.teacher.training


@pytest.mark.parametrize("quantizer", ["vq", "fsq"])
def test_perturbation_gives_a_share_of_the_pictures_near_codes(quantizer):
    model = visual.scrambled(build_tokenizer(visual.small_config("dar", quantizer=quantizer, levels=[4, 4, 3])))
    latents = model.latents(torch.rand(5, 3, 16, 16) * 2 - 1)
    book = model.quantize.lookup(torch.arange(model.codebook_size))
    order = torch.cdist(latents.continuous.movedim(1, -1), book).argsort(-1)
    draws = torch.stack([perturb(latents, model.quantize, 0.3, 4) for _ in range(200)])
    codes = torch.cdist(draws.movedim(2, -1), book).argmin(-1)
    assert (codes[..., None] == order).int().argmax(-1).unique().tolist() == [0, 1, 2, 3]
    assert (codes != latents.codes).flatten(2).any(2).float().mean().item() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(torch.autograd.grad(draws[0].sum(), latents.quantized)[0], torch.ones_like(latents.quantized))
    annealed = Perturbation(neighbours=101, anneal_start=10, anneal_steps=20)
    assert [annealed.neighbours_at(step) for step in (0, 10, 20, 30, 99)] == [101, 101, 51, 1, 1]


def test_loss_weights_can_be_edited_on_a_resume_and_helpers_are_never_saved(corpus, parts, tmp_path):
    def train(steps, *edits):
        words = [f"loss.perceptual={parts.dinov2}", "loss.gan={width: 8, layers: 2}", f"train.steps={steps}", *edits]
        return jobs.train("tokenizer", tmp_path, corpus / "shards", *words)[-1]

    def total(row, **weights):
        weights = {"reconstruction": 1, "perceptual_dinov2": 1, "codebook": 1, "commitment": 0.25} | weights
        return pytest.approx(sum(weight * row[f"loss/{name}"] for name, weight in weights.items()), rel=1e-4)

    row = train(1)
    assert row["loss"] == total(row)
    assert not [name for name in stored_shapes(find_checkpoint(tmp_path).path) if "perceptual" in name]
    row = train(2, "loss.gan.weight=0.5", "loss.perceptual_weight=3", "loss.commitment_weight=2")
    assert row["loss"] == total(row, adversarial=0.5, perceptual_dinov2=3, commitment=2)
    row = train(3, "loss.gan.weight=0.1")
    assert row["loss"] == total(row, adversarial=0.1)
    row = train(4)
    assert row["loss"] == total(row) and "loss/adversarial" not in row
    with pytest.raises(RunError, match=r"loss\.gan\.lecam.*loss\.gan\.weight is 0"):
        train(5, "loss.gan.lecam=1")


class LinearTokenizer(VisualTokenizer):
    """All that a third architecture has to supply."""

    def __init__(self, config):
        super().__init__(config)
        self.quantize = self.build_quantizer()
        self.encoder = nn.Conv2d(3, self.quantize.dim, 4, stride=4)
        self.decoder = nn.ConvTranspose2d(self.quantize.dim, 3, 4, stride=4)

    @staticmethod
    def side_multiple(config):
        return 4

    def encode_features(self, images):
        return self.encoder(images)

    def decode_latents(self, quantized, noise=None, steps=None):
        return self.decoder(quantized)

    def blocks(self):
        return []


def test_a_third_architecture_is_one_class_and_one_line(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "linear", LinearTokenizer)
    words = ["model.architecture=linear", f"data.val=[{corpus}/val.tar]", "train.steps=8", "optimizer.lr=3e-2"]
    rows = jobs.train("tokenizer", tmp_path, corpus / "shards", *words)
    assert rows[-1]["val/psnr"] > rows[0]["val/psnr"] + 1
    assert load_visual_tokenizer(tmp_path / "export").encode(torch.zeros(1, 3, 32, 32)).shape == (1, 8, 8)
