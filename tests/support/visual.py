"""The smallest tokenizers, and labelled pictures for them."""

import torch
import torch.nn.functional as F

from models import TokenizerConfig
from models.tokenizer.architectures import build_tokenizer
from models.tokenizer.storage import save_visual_tokenizer
from tests.support import files, jobs

DAR_SIZES = {"tokens": 8, "groups": 4, "head_dim": 8, "encoder_patch_size": 8, "denoiser_patch_size": 8}
DAR_SIZES |= {"encoder_width": 16, "decoder_width": 16, "denoiser_width": 16}
DAR_SIZES |= {"encoder_layers": 1, "decoder_layers": 1, "denoiser_layers": 2}
CLASSES = ["ant", "bee", "cat"]


def small_config(architecture, **changes):
    """For 16 px: 2 x 2 codes, or a sequence of 8."""
    sizes = {"width": 8, "multipliers": [1, 1], "patch_size": 4, "blocks": 1, "latent_channels": 8, "attention": False}
    sizes = {"dar": dict(DAR_SIZES)} if architecture == "dar" else sizes
    return TokenizerConfig(architecture=architecture, **{"codebook_size": 32, "image_size": 16} | sizes | changes)


def scrambled(network):
    """Branches that start at zero would hide their faults."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else parameter[0].numel() ** -0.5))
    return network.eval()


def write_tokenizer(folder, architecture="conv", seed=0):
    """An export with random weights."""
    torch.manual_seed(seed)
    folder.mkdir(parents=True)
    sizes = {"dar": DAR_SIZES | {"shortcuts": True}} if architecture == "dar" else {}
    network = build_tokenizer(small_config(architecture, **sizes))
    latents = network.latents(F.interpolate(torch.rand(8, 3, 4, 4) * 2 - 1, (16, 16), mode="bicubic")).continuous
    codebook = latents.movedim(1, -1).flatten(0, 2)[:32].detach()  # from data, so that pictures differ in their codes
    scrambled(network.diff_decoder if architecture == "dar" else network.decoder)
    network.quantize.embedding.weight.data = codebook
    save_visual_tokenizer(network, folder)
    return folder


def write_class_folders(folder, count=21):
    for index in range(count):
        (folder / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        (folder / CLASSES[index % 3] / f"{index:02d}.png").write_bytes(files.jpeg(index, (16, 16), "PNG"))
    return folder


def dar_arguments(output, source, *overrides):
    """The D-AR demo's config at the smallest size."""
    sizes = [f"model.dar.{key}={value}" for key, value in DAR_SIZES.items()]
    config = jobs.ROOT / "configs/tokenizer/dar_demo.yaml"
    words = [f"output_dir={output}", f"data.train=[{source}]", "data.image_size=16", "model.revive_after=2"]
    return ["train_tokenizer", config, *words, *jobs.SMALL, *sizes, *overrides]
