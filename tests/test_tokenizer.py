import argparse
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from omegaconf import OmegaConf
from scipy.linalg import sqrtm
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from models import ModelError, TokenizerConfig, TokenizerLoss, TokenizerMetrics, TokenizerTask, load_visual_tokenizer
from models.tokenizer import quantizers
from models.tokenizer.architectures import build_tokenizer
from models.tokenizer.metrics import frechet_distance, psnr, ssim
from models.tokenizer.perceptual import Inception
from models.tokenizer.settings import GanLoss
from tests.support import jobs
from tests.test_run import MakesAFolder
from tools.jobs import open_config
from training.run.checkpoints import find_checkpoint
from training.run.tensors import load_tensors, stored_shapes

SMALL = TokenizerConfig(width=32, multipliers=[1, 2], latent_channels=16, codebook_size=64, shortcuts=False)


def small(**changes):
    return dataclasses.replace(SMALL, **changes)


def llamagen_weights():
    weights = build_tokenizer(SMALL).state_dict()
    del weights["quantize.idle"]
    return weights | {"quantize.embedding.weight": 3 * torch.randn(64, 8), "quantize.codebook_used": torch.zeros(9)}


def llamagen_by_the_book(weights, images):
    """The published design, straight from its key names."""

    def conv(x, name, **options):
        return F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **(options or {"padding": "same"}))

    def norm(x, name):
        return F.group_norm(x, 32, weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6)

    def residual(x, name):
        branch = conv(
            F.silu(norm(conv(F.silu(norm(x, f"{name}.norm1")), f"{name}.conv1"), f"{name}.norm2")), f"{name}.conv2"
        )
        return branch + (x if x.shape == branch.shape else conv(x, f"{name}.nin_shortcut"))

    def attention(x, name):
        q, k, v = (conv(norm(x, f"{name}.norm"), f"{name}.{part}").flatten(2) for part in "qkv")
        return x + conv((v @ (q.mT @ k / x.shape[1] ** 0.5).softmax(2).mT).view_as(x), f"{name}.proj_out")

    def level(x, name, blocks, lowest):
        for block in range(blocks):
            x = residual(x, f"{name}.res.{block}")
            x = attention(x, f"{name}.attn.{block}") if lowest else x
        return x

    def middle(x, side):
        return residual(attention(residual(x, f"{side}.mid.0"), f"{side}.mid.1"), f"{side}.mid.2")

    x = level(conv(images, "encoder.conv_in"), "encoder.conv_blocks.0", 2, False)
    x = level(
        conv(F.pad(x, (0, 1, 0, 1)), "encoder.conv_blocks.0.downsample.conv", stride=2),
        "encoder.conv_blocks.1",
        2,
        True,
    )
    x = conv(conv(F.silu(norm(middle(x, "encoder"), "encoder.norm_out")), "encoder.conv_out"), "quant_conv")
    book = F.normalize(weights["quantize.embedding.weight"])
    codes = torch.cdist(F.normalize(x).movedim(1, -1), book).argmin(-1)
    x = level(
        middle(conv(conv(book[codes].movedim(-1, 1), "post_quant_conv"), "decoder.conv_in"), "decoder"),
        "decoder.conv_blocks.0",
        3,
        True,
    )
    x = level(
        conv(F.interpolate(x, scale_factor=2), "decoder.conv_blocks.0.upsample.conv"), "decoder.conv_blocks.1", 3, False
    )
    return codes, conv(F.silu(norm(x, "decoder.norm_out")), "decoder.conv_out")


@pytest.mark.parametrize(("name", "count"), [("vq16", 71_883_403), ("vq8", 70_109_835)])
def test_the_configs_have_llamagen_s_parameter_counts(name, count):
    with torch.device("meta"):
        model = build_tokenizer(open_config(f"configs/tokenizer/{name}.yaml", [])[1].model)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("layout", ["ema", "model", "bare", "legacy"])
def test_a_llamagen_file_loads_by_its_shapes_and_runs_no_code(tmp_path, layout):
    weights, images = llamagen_weights(), torch.rand(2, 3, 16, 24) * 2 - 1
    extras = {
        "args": argparse.Namespace(lr=1),
        "rng": np.random.get_state(),
        "config": OmegaConf.create({"a": 1}),
        "x": MakesAFolder(tmp_path / "ran"),
    }
    content = {"ema": {"ema": weights, "model": llamagen_weights()}, "bare": weights}.get(
        layout, {"model": weights, "ema": None}
    )
    torch.save(
        content if layout == "bare" else content | extras,
        tmp_path / "vq.pt",
        _use_new_zipfile_serialization=layout != "legacy",
    )
    model = load_visual_tokenizer(tmp_path / "vq.pt")
    codes, expected = llamagen_by_the_book(weights, images)
    assert not model.training and not (tmp_path / "ran").exists() and torch.equal(model.encode(images), codes)
    torch.testing.assert_close(model.decode(codes), expected.clamp(-1, 1), atol=1e-4, rtol=0)


def test_a_stored_config_wins_and_wrong_keys_are_listed(tmp_path):
    config = small(quantizer="fsq", shortcuts=True)
    weights = build_tokenizer(config).state_dict()
    torch.save({"model": weights, "config": {"model": dataclasses.asdict(config)}}, tmp_path / "stored.pt")
    assert load_visual_tokenizer(tmp_path / "stored.pt", {"width": 4}).config == config
    torch.save(weights, tmp_path / "bare.pt")
    OmegaConf.save({"model": dataclasses.asdict(config), "train": {}}, tmp_path / "config.yaml")
    for given in (tmp_path / "config.yaml", dataclasses.asdict(config)):
        assert load_visual_tokenizer(tmp_path / "bare.pt", given).config == config
    broken = llamagen_weights()
    broken["extra.weight"] = broken.pop("decoder.conv_out.bias")
    torch.save(broken, tmp_path / "broken.pt")
    with pytest.raises(ModelError, match=r"missing keys: decoder\.conv_out\.bias; unexpected keys: extra\.weight"):
        load_visual_tokenizer(tmp_path / "broken.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "bare.pt").read_bytes()[:5000])
    with pytest.raises(ModelError, match=r"cut\.pt is not a whole"):
        load_visual_tokenizer(tmp_path / "cut.pt")


def test_fine_tuning_starts_from_a_llamagen_file_and_keeps_its_codes(corpus, tmp_path):
    torch.save({"model": (weights := llamagen_weights())}, tmp_path / "vq.pt")
    shape = (
        "model={width: 32, multipliers: [1, 2], blocks: 2, latent_channels: 16, patch_size: 1, attention: true, "
        "revive_after: 9}"
    )
    words = [
        corpus / "shards",
        shape,
        f"init_from={tmp_path}/vq.pt",
        "train.steps=1",
        "optimizer.lr=1e-5",
        "data.image_size=16",
    ]
    with pytest.raises(ModelError, match=r"model\.shortcuts=false"):
        jobs.train("tokenizer", tmp_path / "wrong", *words)
    jobs.train("tokenizer", tmp_path / "run", *words, "model.shortcuts=false")
    for name, tensor in load_visual_tokenizer(tmp_path / "run/export").named_parameters():
        torch.testing.assert_close(tensor, weights[name], atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["vq", "fsq", "lfq"])
def test_quantizers_work_in_fp32_under_autocast_and_pass_gradients(kind):
    model, images = (
        build_tokenizer(small(quantizer=kind, levels=[4, 3, 5])),
        (torch.rand(2, 3, 16, 16) * 2 - 1).requires_grad_(),
    )
    with torch.autocast("cpu", torch.bfloat16):
        latents = model.latents(images)
    book = model.quantize.lookup(torch.arange(model.codebook_size))
    assert latents.continuous.dtype == latents.quantized.dtype == torch.float32 and len(book.unique(dim=0)) == len(book)
    assert torch.equal(latents.codes, torch.cdist(latents.continuous.movedim(1, -1).double(), book.double()).argmin(-1))
    torch.testing.assert_close(latents.quantized, book[latents.codes].movedim(-1, 1))
    assert torch.autograd.grad(latents.quantized[:, 0].sum(), images)[0].abs().sum() > 0


@pytest.mark.parametrize("kind", ["vq", "lfq"])
def test_the_entropy_term_equals_its_definition(monkeypatch, kind):
    monkeypatch.setattr(quantizers, "_CHUNK", 64 * 7)
    quantizer = quantizers.QUANTIZERS[kind](SMALL)
    latents = quantizer(torch.randn(50, quantizer.dim))[0]
    chances = (
        -torch.cdist(latents, quantizer.lookup(torch.arange(64))).square() * (100 if kind == "vq" else 1)
    ).softmax(1)
    expected = torch.special.entr(chances).sum(1).mean() - torch.special.entr(chances.mean(0)).sum()
    assert quantizer.entropy(latents).item() == pytest.approx(expected.item(), abs=1e-3)


def test_262144_codes_are_searched_in_chunks():
    quantizer = quantizers.VectorQuantizer(small(codebook_size=262_144))
    wanted = torch.randint(262_144, (600,))
    with torch.profiler.profile(profile_memory=True) as profile:
        assert torch.equal(quantizer(quantizer.lookup(wanted))[1], wanted)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 100e6  # all pairs would take 629 MB


def test_codes_start_from_data_and_dead_ones_restart():
    quantizer = quantizers.VectorQuantizer(small(codebook_size=8, revive_after=2))

    def step(latents):
        quantizer.observe(*quantizer(latents))
        return quantizer.revive()[:, 0]

    first = F.normalize(torch.randn(40, 8))
    assert step(first).all() and torch.cdist(quantizer.embedding.weight, first).amin(1).max() < 1e-3
    alive = quantizer.embedding.weight[:1].detach().expand(40, 8).clone()
    assert not step(alive).any() and step(alive).tolist() == [False] + [True] * 7


def test_each_player_gets_only_its_own_gradient_and_scores_ignore_the_batch():
    task = TokenizerTask(
        SMALL,
        TokenizerLoss(gan=GanLoss(weight=1, start_step=2, ramp_steps=4, width=8, layers=2, adaptive=True, lecam=1)),
        TokenizerMetrics(),
    )
    batch = {"images": torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)}
    task.step = 2
    assert "adversarial" not in task(batch)
    task.step = 3
    terms = task(batch)
    assert terms["adversarial"].weight == 0.25
    for name, reached in (("adversarial", {"encoder", "decoder"}), ("discriminator", {"discriminator"})):
        gradients = torch.autograd.grad(terms[name].sum, list(task.parameters()), retain_graph=True, allow_unused=True)
        assert {
            task.part_of(n)
            for (n, _), gradient in zip(task.named_parameters(), gradients, strict=True)
            if gradient is not None
        } == reached
    last = task.tokenizer.decoder.conv_out.weight
    norms = [
        torch.autograd.grad(terms[name].sum, last, retain_graph=True)[0].norm()
        for name in ("adversarial", "reconstruction")
    ]
    torch.testing.assert_close(*norms, rtol=1e-3, atol=0)
    images = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(task.discriminator.network(images)[:1], task.discriminator.network(images[:1]))


def test_both_networks_train_and_the_average_is_what_is_exported(corpus, tmp_path):
    jobs.train(
        "tokenizer",
        tmp_path,
        corpus / "shards",
        "loss.gan={weight: 0.5, start_step: 1, width: 8, layers: 2}",
        "checkpoint.every=1",
    )

    def stored(step):
        folder = find_checkpoint(tmp_path / f"checkpoints/step_{step:08d}").path
        load_tensors(tensors := {name: torch.empty(shape) for name, shape in stored_shapes(folder).items()}, folder)
        return tensors

    before, after, name = stored(3), stored(4), "tokenizer.encoder.conv_in.weight"
    assert not any(
        torch.equal(before[key], after[key]) for key in (f"model.{name}", "model.discriminator.network.0.weight")
    )
    torch.testing.assert_close(after[f"ema.{name}"], before[f"ema.{name}"].lerp(after[f"model.{name}"], 1 - 5 / 14))
    for path in (tmp_path, tmp_path / "export"):
        assert torch.equal(load_visual_tokenizer(path).encoder.conv_in.weight, after[f"ema.{name}"])


def test_psnr_and_ssim_agree_with_scikit_image():
    real = F.interpolate(torch.rand(3, 3, 6, 6), (24, 32), mode="bilinear") * 2 - 1
    made = (real + 0.2 * torch.randn_like(real)).clamp(-1, 1)
    pairs = list(zip(real.numpy(), made.numpy(), strict=True))
    assert psnr(made, real).tolist() == pytest.approx(
        [peak_signal_noise_ratio(*pair, data_range=2) for pair in pairs], abs=1e-4
    )
    assert ssim(made, real).tolist() == pytest.approx(
        [structural_similarity(*pair, data_range=2, channel_axis=0) for pair in pairs], abs=1e-5
    )


def test_the_frechet_distance_equals_its_closed_form():
    ours, theirs = torch.randn(200, 6) @ torch.randn(6, 6), torch.randn(200, 6) + 1
    first, second = np.cov(ours.T), np.cov(theirs.T)
    expected = (ours.mean(0) - theirs.mean(0)).square().sum().item() + np.trace(
        first + second - 2 * sqrtm(first @ second).real
    )
    assert frechet_distance(ours, theirs) == pytest.approx(expected, rel=1e-5)


def test_perceptual_networks_are_named_for_what_they_are(corpus, parts, tmp_path, monkeypatch):
    """LPIPS and Inception are the real networks, with random trunks where their downloads would lie."""
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(
        torchvision.models.squeezenet1_1().state_dict(),
        tmp_path / "hub/checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2],
    )
    with monkeypatch.context() as patch:
        patch.setattr("torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save(FeatureExtractorInceptionV3("x", ["2048"]).state_dict(), tmp_path / "inception.pt")
    pixels = torch.randint(256, (1, 3, 400, 400), dtype=torch.uint8)  # shrinking shows whether a resize antialiases
    standard = FeatureExtractorInceptionV3("x", ["2048"], str(tmp_path / "inception.pt"))(pixels)[0]
    ours = Inception(str(tmp_path / "inception.pt")).features(pixels / 127.5 - 1)
    assert standard.norm() > 0 and (ours - standard).norm() <= 1e-5 * standard.norm()
    common = [corpus / "shards", f"data.val=[{corpus}/val.tar]", "eval.max_samples=2", "train.steps=1"]
    row = jobs.train(
        "tokenizer",
        tmp_path / "a",
        *common,
        "loss.perceptual=lpips_squeeze",
        f"metrics.inception={tmp_path}/inception.pt",
    )[-1]
    assert (
        row["loss/perceptual_lpips_squeeze"] > 0
        and row["val/perceptual_lpips_squeeze"] > 0
        and row["val/rfid"] is not None
    )
    row = jobs.train(
        "tokenizer",
        tmp_path / "b",
        *common,
        f"loss.perceptual={parts.dinov2}",
        f"metrics.frechet_backbone={parts.dinov2}",
    )[-1]
    assert (
        row["val/perceptual_dinov2"] > 0
        and row["val/frechet_dinov2"] > 0
        and not any("lpips" in key or "rfid" in key for key in row)
    )
