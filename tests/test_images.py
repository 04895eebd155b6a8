import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from data import BadSample
from data.media.images import decode_image, decode_pixels, resize, to_tensor
from data.settings import Limits
from tests.support import files


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def pixels(data):
    found = np.asarray(decode_image(data, Limits())).astype(int)
    assert np.array_equal(decode_pixels(data, Limits())[0].permute(1, 2, 0), found)
    return found


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.open(io.BytesIO(files.jpeg(0))), "JPEG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert (
        np.array_equal(pixels(data), upright) and decode_image(data, Limits(), shortest=4).info["size"] == upright.size
    )


def test_transparency_goes_on_white_and_16_bits_keep_their_tone():
    assert pixels(saved(Image.new("RGBA", (2, 2), (255, 0, 0, 128))))[0, 0].tolist() == [255, 127, 127]
    assert pixels(saved(Image.new("LA", (2, 2), (0, 0))))[0, 0].tolist() == [255, 255, 255]
    assert pixels(saved(Image.new("P", (2, 2), 0), "GIF", transparency=0))[0, 0].tolist() == [255, 255, 255]
    assert pixels(saved(Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))))[0, 0].tolist() == [100, 100, 100]


def test_an_oversized_picture_and_a_program_are_refused():
    with pytest.raises(BadSample, match="image_megapixels"):
        decode_image(saved(Image.new("1", (13000, 13000))), Limits())
    with pytest.raises(BadSample, match="not a known image format"):
        decode_image(saved(Image.new("RGB", (4, 4)), "EPS"), Limits())


@pytest.mark.parametrize("frames", [(), (1,), (2,)])
@pytest.mark.parametrize(("seed", "size", "wanted"), [(3, (200, 150), (64, 48)), (0, (51, 37), (30, 20))])
def test_resizing_agrees_with_pillow_and_keeps_colours_last(frames, seed, size, wanted):
    image = decode_image(files.jpeg(seed, size), Limits())
    found = resize(to_tensor(image).expand(*frames, -1, -1, -1), *wanted[::-1])
    assert (found.int() - to_tensor(image.resize(wanted, Image.Resampling.BICUBIC))).abs().max() <= 1
    assert found.movedim(-3, -1).is_contiguous()


def test_real_files_look_as_in_a_viewer(real_data):
    folder = real_data / "image-formats"
    got = {path.name: pixels(str(path)) for path in folder.iterdir()}
    # Each pair shows one scene: with another digit on it, and in inks with no colour profile.
    for odd, plain in (("Landscape_6.jpg", "Landscape_1.jpg"), ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg")):
        assert np.abs(got[odd] - got[plain]).mean() < 5
    assert np.abs(got["basn0g16.png"][..., 0] - np.asarray(Image.open(folder / "basn0g16.png")) / 257).max() <= 0.5
    for name in got.keys() - {"Landscape_6.jpg", "basn0g16.png"}:
        rgba = np.asarray(Image.open(folder / name).convert("RGBA")).astype(float)
        alpha = rgba[..., 3:] / 255
        assert np.abs(got[name] - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 1, name


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {}), ("RGB", {"progressive": True, "subsampling": 0}), ("L", {}), ("CMYK", {})]
)
def test_the_fast_jpeg_path_gives_pillow_s_pixels(mode, options):
    data = saved(Image.open(io.BytesIO(files.jpeg(0, (51, 37)))).convert(mode), "JPEG", **options)
    found, size = decode_pixels(data, Limits())
    assert size == (51, 37) and np.array_equal(found.permute(1, 2, 0), pixels(data))
    with pytest.raises(BadSample, match="bad_image"):
        decode_pixels(data[:-60], Limits())
