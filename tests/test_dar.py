import argparse
import copy
import math
import signal
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from safetensors.torch import load_file

from models import ModelError, TokenizerConfig, TokenizerLoss, TokenizerMetrics, TokenizerTask, load_visual_tokenizer
from models.tokenizer.architectures import build_tokenizer
from models.tokenizer.foreign import dar_settings
from tests.support import jobs, visual
from tools.jobs import open_config, open_trained

# D-AR's own keys. No two sizes agree that need not, and there are more steps than groups.
THEIRS = yaml.safe_load("""
{encoder_patch_size: 8, num_encoder_layers: 2, num_decoder_layers: 1, encoder_dim: 128, decoder_dim: 64, vq_dim: 6,
 vq_codebook_size: 50, num_denoising_steps: 5, num_query_groups: 3, num_all_queries: 12, queries_per_step: 4,
 query_low_rank: true, vq_enable: true, sampling_resolution: 16,
 diff_decoder: {in_dim: 3, out_dim: 3, dim: 128, cond_dim: 64, patch_size: 4, depth: 2, data_std: 0.5, time_shift: 3,
                mlp_head: false, share_time_encoding: false}}
""")


class ByTheBook:
    """The published design at the sizes of THEIRS, straight from its key names."""

    def __init__(self, weights):
        self.weights = weights

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights.get(f"{name}.bias"))

    def two(self, x, first, second):
        return self.linear(F.silu(self.linear(x, first)), second)

    def norm(self, x, name=None):
        return F.layer_norm(x, x.shape[-1:], *(self.weights.get(f"{name}.{part}") for part in ("weight", "bias")), 1e-6)

    def rotate(self, x, grid):
        places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
        angles = (places[:, :, None] * 10000 ** (-torch.arange(16) / 16)).flatten(1)
        turned = torch.view_as_complex(x[:, :, : len(places)].unflatten(3, (32, 2)).contiguous()) * (1j * angles).exp()
        return torch.cat([torch.view_as_real(turned).flatten(3), x[:, :, len(places) :]], dim=2)

    def attention(self, name, x, context=None, grid=None, visible=None):
        inputs = {"q": x, "k": x if context is None else context, "v": x if context is None else context}
        q, k, v = (
            self.linear(y, f"{name}.{part}").unflatten(2, (-1, 64)).transpose(1, 2) for part, y in inputs.items()
        )
        q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        if grid:
            q, k = self.rotate(q, grid), self.rotate(k, grid) if context is None else k
        scores = q @ k.mT / 8 if visible is None else (q @ k.mT / 8).masked_fill(~visible, -math.inf)
        return self.linear((scores.softmax(3) @ v).transpose(1, 2).flatten(2), f"{name}.proj")

    def block(self, name, x, patches=0, grid=None):
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        visible[:, :patches] = True
        attended = self.attention(f"{name}.attention", self.norm(x, f"{name}.norm1"), None, grid, visible)
        x = x + self.weights[f"{name}.gate1"] * attended
        mixed = self.two(self.norm(x, f"{name}.norm2"), f"{name}.mlp.fc1", f"{name}.mlp.fc2")
        return x + self.weights[f"{name}.gate2"] * mixed

    def latents(self, images):
        patches = F.conv2d(images, self.weights["patchify.weight"], self.weights["patchify.bias"], stride=8)
        queries = self.linear(self.weights["query_embedding.weight"][:12], "query_linear").expand(len(images), -1, -1)
        x = torch.cat([self.norm(patches.flatten(2).mT), queries], dim=1)
        for layer in range(2):
            x = self.block(f"encoder_layers.{layer}", x, x.shape[1] - 12, patches.shape[2:])
        return F.normalize(self.linear(self.norm(x[:, -12:]), "quant_in_conv"), dim=2)

    def book(self):
        return F.normalize(self.weights["quantize.embedding.weight"])

    def encode(self, images):
        return torch.cdist(self.latents(images), self.book()).argmin(2)

    def velocity(self, noisy, time, codes, group):
        x = self.linear(self.book()[codes], "quant_out_conv") + self.weights["decoder_embedding.weight"][:12]
        conditions = self.norm(self.block("decoder_layers.0", x))[:, 4 * group : 4 * group + 4]
        conditions = self.norm(self.linear(conditions, "diff_decoder.net.cond_mlp"))
        patches = F.pixel_unshuffle(noisy, 4)
        x, grid = self.linear(patches.flatten(2).mT, "diff_decoder.net.conv_in"), patches.shape[2:]
        angles = 1000 * time * 10000 ** (-torch.arange(64) / 64)
        for name in ("diff_decoder.net.blocks.0", "diff_decoder.net.blocks.1"):
            when = self.two(torch.cat([angles.cos(), angles.sin()]), *(f"{name}.time_embed.mlp.{i}" for i in (0, 2)))
            context = self.norm(self.two(conditions, f"{name}.cond_embed.0", f"{name}.cond_embed.2"))
            read = self.attention(f"{name}.cross_attn", self.norm(x), context, grid)
            m = self.linear(F.silu(when + read), f"{name}.adaLN_modulation.1").chunk(6, dim=2)
            x = x + m[2] * self.attention(f"{name}.attention", self.norm(x) * (1 + m[1]) + m[0], None, grid)
            x = x + m[5] * self.two(self.norm(x) * (1 + m[4]) + m[3], f"{name}.mlp.fc1", f"{name}.mlp.fc2")
        return F.pixel_shuffle(self.linear(self.norm(x), "diff_decoder.net.conv_out").mT.reshape(patches.shape), 4)

    def decode(self, codes, x, steps):
        times, previous = [*(step / (step + 3 * (5 - step)) for step in range(steps)), 1], None
        for step, group in enumerate([0, 1, 1, 2, 2][:steps]):
            velocity = self.velocity(x, times[step], codes, group)
            x = x + (times[step + 1] - times[step]) * (velocity if step == 0 else 1.5 * velocity - 0.5 * previous)
            previous = velocity
        return (x / 0.5).clamp(-1, 1)


@pytest.fixture(scope="module")
def weights():
    """With the keys that D-AR's trainer saves, and a small alignment head."""
    torch.manual_seed(0)
    weights = visual.scrambled(build_tokenizer(TokenizerConfig(**dar_settings(THEIRS, "")))).state_dict()
    del weights["quantize.idle"]
    for index, shape in {0: (16, 128), 2: (16, 16), 4: (32, 16)}.items():
        weights[f"diff_decoder.net.repa_out.{index}.weight"] = torch.randn(shape) / 4
        weights[f"diff_decoder.net.repa_out.{index}.bias"] = torch.randn(shape[0])
    return weights | {"quantize.codebook_used": torch.zeros(65536)}


def save_as_their_trainer(path, weights, section, monkeypatch):
    """The config is an object of a class that no reader has."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "config_util", module := types.ModuleType("config_util"))
        module.Config = type("Config", (), {"__module__": "config_util"})
        config = module.Config()
        config._data = {"model": section}
        stale = {name: torch.zeros(1) for name in weights}
        torch.save({"model": stale, "ema": weights, "args": argparse.Namespace(lr=1), "config": config}, path)
    return path


def test_a_checkpoint_of_d_ar_s_own_class_gives_its_codes_and_decodes(real_data):
    model = load_visual_tokenizer(real_data / "dar-tiny/tokenizer.pt")
    expected = load_file(real_data / "dar-tiny/expected.safetensors")
    codes = model.encode(expected["images"])
    assert torch.equal(codes, expected["codes"][:, None])
    for name, steps in (("decoded", None), ("decoded_half", 2)):
        decoded = model.decode(codes, expected["noise"], steps)
        torch.testing.assert_close(decoded, expected[name].clamp(-1, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("stored", ["pickled", "yaml"])
def test_other_sizes_follow_the_published_design(weights, tmp_path, monkeypatch, stored):
    if stored == "pickled":
        model = load_visual_tokenizer(save_as_their_trainer(tmp_path / "dar.pt", weights, THEIRS, monkeypatch))
    else:
        torch.save({"model": weights}, tmp_path / "dar.pt")
        with pytest.raises(ModelError, match="pass its YAML as `config`"):
            load_visual_tokenizer(tmp_path / "dar.pt")
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump({"model": THEIRS}), "utf-8-sig", newline="\r\n")
        model = load_visual_tokenizer(tmp_path / "dar.pt", tmp_path / "theirs.yaml")
    book, images, noise = ByTheBook(weights), torch.rand(2, 3, 16, 24) * 2 - 1, torch.randn(2, 3, 16, 24)
    codes = model.encode(images)
    assert torch.equal(codes, book.encode(images)[:, None]) and len(codes.unique()) > 3
    for steps in (1, 3, 5):
        expected = book.decode(codes[:, 0], noise, steps)
        torch.testing.assert_close(model.decode(codes, noise, steps), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(model.decode(codes[..., :8], noise), model.decode(codes, noise, 3), atol=1e-4, rtol=0)
    assert model.decode(codes).shape == (2, 3, 16, 16)
    with pytest.raises(ValueError, match="whole groups of 4"):
        model.decode(codes[..., :6])
    with pytest.raises(ValueError, match="steps must be from 1 to 3 with 8 codes"):
        model.decode(codes[..., :8], steps=4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vq_enable", False),
        ("query_low_rank", False),
        ("queries_per_step", 6),
        ("output_resolution", 512),
        ("a_later_idea", 1),
        ("diff_decoder.mlp_head", True),
        ("diff_decoder.share_time_encoding", True),
        ("diff_decoder.in_dim", 4),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name(tmp_path, monkeypatch, key, value):
    section = copy.deepcopy(THEIRS)
    (section["diff_decoder"] if "." in key else section)[key.rpartition(".")[2]] = value
    path = save_as_their_trainer(tmp_path / "dar.pt", {"patchify.bias": torch.zeros(1)}, section, monkeypatch)
    with pytest.raises(ModelError, match=rf"dar\.pt is a variant of D-AR .*{key}"):
        load_visual_tokenizer(path)


def test_the_published_config_has_300m_parameters():
    with torch.device("meta"):
        model = build_tokenizer(open_config("configs/tokenizer/dar.yaml", [])[1].model)
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(300e6, rel=0.01)


def test_the_loss_is_the_published_objective(weights, monkeypatch):
    task = TokenizerTask(
        TokenizerConfig(**dar_settings(THEIRS, ""), revive_after=0), TokenizerLoss(), TokenizerMetrics()
    )
    task.tokenizer.load_state_dict(weights, strict=False)
    pixels, noise = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8), torch.randn(3, 3, 16, 16)
    progress, groups = [0.1, 0.2, 0.95], [0, 1, 2]
    monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.tensor(progress))
    monkeypatch.setattr(torch, "randn", lambda *_, **__: noise)
    terms = task({"images": pixels})
    book, images = ByTheBook(weights), pixels / 127.5 - 1
    codes = book.encode(images)
    gaps = (book.latents(images) - book.book()[codes]).square().mean(2)
    mean_tokens = 4 / 6 + 8 / 3 + 12 / 2  # the groups are drawn with the chances 1/6, 1/3 and 1/2
    for index, (u, group) in enumerate(zip(progress, groups, strict=True)):
        time, target = u / (u + 3 * (1 - u)), 0.5 * images[index]
        velocity = book.velocity((time * target + (1 - time) * noise[index])[None], time, codes[index, None], group)
        flow = (velocity - (target - noise[index])).square().mean() / 0.25
        assert terms["flow"].per_sample[index].item() == pytest.approx(flow.item(), rel=1e-3)
        codebook = gaps[index, : 4 * group + 4].sum() / mean_tokens
        assert terms["codebook"].per_sample[index].item() == pytest.approx(codebook.item(), rel=1e-3)
    assert {name: term.weight for name, term in terms.items()} == {"flow": 1, "codebook": 1, "commitment": 0.25}


def test_fine_tuning_starts_from_their_file_and_says_which_sizes_it_needs(
    weights, corpus, parts, tmp_path, monkeypatch
):
    path = save_as_their_trainer(tmp_path / "dar.pt", weights, THEIRS, monkeypatch)
    alignment = f"loss.alignment={{weight: 0.5, teacher: {parts.dinov2}, width: 16, image_size: 28}}"
    words = [corpus / "shards", f"init_from={path}", "train.steps=1", "optimizer={kind: adamw, lr: 1e-5}", alignment]
    with pytest.raises(ModelError, match=r"needs .*model\.dar\.encoder_width=128") as refusal:
        jobs.run(*visual.dar_arguments(tmp_path / "wrong", *words))
    jobs.run(*visual.dar_arguments(tmp_path / "run", *words, *str(refusal.value).partition(" needs ")[2].split()))
    for name, tensor in load_visual_tokenizer(tmp_path / "run/export").named_parameters():
        torch.testing.assert_close(tensor, weights[name], atol=2e-5, rtol=0)
    head = open_trained(str(tmp_path / "run"), []).model.alignment.layers
    torch.testing.assert_close(head[0].weight, weights["diff_decoder.net.repa_out.0.weight"], atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def every_loss(corpus, parts):
    return [
        corpus / "shards",
        f"data.val=[{corpus}/val.tar]",
        "eval={batch_size: 4, generate_samples: 4}",
        f"loss.alignment={{weight: 0.5, teacher: {parts.dinov2}, width: 16, image_size: 28}}",
        f"loss.perceptual={parts.dinov2}",
        "loss.perturbation={rate: 0.5, neighbours: 4}",
    ]


@pytest.fixture(scope="module")
def whole_run(every_loss, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dar")
    jobs.Job(folder, visual.dar_arguments(folder / "run", *every_loss)).wait()
    return folder / "run"


def die_in_step_3():
    forward = TokenizerTask.forward
    TokenizerTask.forward = lambda self, batch: signal.raise_signal(9) if self.step == 3 else forward(self, batch)


def test_a_killed_run_resumes_with_identical_losses(every_loss, whole_run, tmp_path):
    words = visual.dar_arguments(tmp_path / "run", *every_loss)
    jobs.Job(tmp_path, [*words, "checkpoint.background=false"], before=die_in_step_3).wait(-signal.SIGKILL)
    assert "resuming from" in jobs.Job(tmp_path, words).wait()
    rows, expected = jobs.metrics(tmp_path / "run"), jobs.metrics(whole_run)
    assert jobs.losses(rows) == jobs.losses(expected) and rows[-1]["val/psnr"] == expected[-1]["val/psnr"]


def test_fsdp_on_two_processes_trains_and_validates_as_one_does(every_loss, whole_run, tmp_path):
    words = [*every_loss, "train.parallel=fsdp", "model.activation_checkpointing=true"]
    jobs.Job(tmp_path, visual.dar_arguments(tmp_path / "run", *words), 2).wait()
    rows, expected = jobs.metrics(tmp_path / "run"), jobs.metrics(whole_run)
    jobs.assert_close(rows, expected, 1e-3)
    for name in ("val/loss", "val/psnr_groups_1", "val/psnr", "loss/alignment", "loss/perceptual_dinov2"):
        assert rows[-1][name] == pytest.approx(expected[-1][name], rel=2e-3)


def test_the_tools_open_a_run_and_see_its_validation_noise(whole_run, corpus, tmp_path):
    jobs.run("tools.evaluate", whole_run / "export", "--output", tmp_path)
    figures, last = yaml.safe_load((tmp_path / "metrics.json").read_text()), jobs.metrics(whole_run)[-1]
    assert (
        figures["val/psnr"] == pytest.approx(last["val/psnr"], abs=1e-4)
        and last["val/psnr"] == last["val/psnr_groups_4"]
    )
    jobs.run("tools.generate", whole_run, corpus / "picture.jpg", "--output", tmp_path / "made.png")
    assert Image.open(tmp_path / "made.png").size == (16, 16) and list(whole_run.glob("samples/*4.png"))
