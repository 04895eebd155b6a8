"""Bytes to the upright RGB picture that a viewer shows, and resizing in uint8."""

import contextlib
import functools
import io
import struct
import threading
import warnings
from typing import Any

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from PIL import Image, ImageCms

from ..errors import BadSample
from ..sample import Sample
from ..settings import Limits
from ..sources.archives import LFS_ADVICE, LFS_POINTER
from .locate import locate, name_of, read_media

# Left out are formats such as EPS, whose readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_DAMAGE = (
    OSError,
    RuntimeError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    ImageCms.PyCMSError,
    Image.DecompressionBombError,
)
_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"BM", b"II*\0", b"MM\0*", b"P5", b"P6")
_MAY_BE_TURNED = (b"Exif\0\0", b"tiff:Orientation")
_OPENING = threading.Lock()
_TURNS = {  # for each EXIF orientation, what makes the picture upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ON_ITS_SIDE = (5, 6, 7, 8)  # the orientations that swap width and height


def decode_image(place: bytes | str, limits: Limits, shortest: int | None = None) -> Image.Image:
    """`shortest` is the side that the caller will shrink it to, which lets a large JPEG decode at a fraction.

    `info["size"]` is the upright size before any of that.
    """
    return _decode(read_media(place, limits), name_of(place), limits, shortest)


def _decode(data: bytes, name: str, limits: Limits, shortest: int | None) -> Image.Image:
    try:
        image = _open(data)
        size = image.size
        if size[0] * size[1] > limits.image_megapixels * 1e6:
            raise BadSample("too_large", f"{name} is {size[0]} x {size[1]}, over data.limits.image_megapixels")
        if shortest:
            image.draft(None, (2 * shortest, 2 * shortest))
        image.load()
        orientation = _orientation(image)
        image = _to_rgb(image)
    except _DAMAGE as error:
        cause = _unknown_format(data) if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadSample("bad_image", f"cannot decode {name} ({cause})") from None
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    image.info = {"size": size[::-1] if orientation in ON_ITS_SIDE else size}
    return image


def decode_pixels(
    place: bytes | str, limits: Limits, shortest: int | None = None
) -> tuple[torch.Tensor, tuple[int, int]]:
    """What `decode_image` gives, as (3, H, W) uint8 with its upright size. A plain JPEG skips Pillow's copies."""
    data = read_media(place, limits)
    if data.startswith(b"\xff\xd8") and not any(mark in data for mark in _MAY_BE_TURNED):
        with contextlib.suppress(ValueError, KeyError):  # Pillow then decides, and words the error
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            in_full = height * width <= limits.image_megapixels * 1e6 and min(height, width) < 4 * (shortest or height)
            if in_full and colours in ("YCbCr", "Gray"):
                return torch.from_numpy(simplejpeg.decode_jpeg(data)).permute(2, 0, 1), (width, height)
    image = _decode(data, name_of(place), limits, shortest)
    return to_tensor(image), image.info["size"]


def stored_frame(place: bytes | str, limits: Limits) -> tuple[tuple[int, int], int]:
    """From a picture's header: its width and height as stored, and its EXIF orientation, from 1 to 8."""
    try:
        image = _open(read_media(place, limits))
        orientation = _orientation(image)
    except _DAMAGE as error:
        raise BadSample("bad_image", f"cannot decode {name_of(place)} ({error})") from None
    return image.size, orientation if orientation in _TURNS else 1


def looks_like_picture(start: bytes) -> bool:
    """By a file's first 16 bytes. A GIF does not count, since it may move."""
    return start.startswith(_SIGNATURES) or start[8:12] in (b"WEBP", b"avif") or _is_heif(start)


def image_of(sample: Sample) -> bytes | str:
    """Where a sample's picture is; the first, if it has several."""
    value = sample.find("image")
    if value is None:
        raise sample.lacks("image", "no_media")
    return locate(value[0] if isinstance(value, list) else value, sample)


def to_tensor(image: Image.Image) -> torch.Tensor:
    """(3, H, W) uint8, laid out channels-last as the fast resize kernels want it."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def resize(pixels: torch.Tensor, height: int, width: int, mode: str = "bicubic") -> torch.Tensor:
    """(3, H, W) or (T, 3, H, W) uint8, antialiased like Pillow."""
    if pixels.shape[-2:] == (height, width):
        return pixels
    # With the strides of `pixels[None]`, PyTorch would take a slower kernel and return colour planes.
    frames = pixels.movedim(-3, -1).contiguous().view(-1, *pixels.shape[-2:], 3).movedim(-1, 1)
    resized = F.interpolate(frames, (height, width), mode=mode, antialias=True)
    return resized[0] if pixels.ndim == 3 else resized


def stack(images: list[torch.Tensor]) -> torch.Tensor:
    """(B, 3, H, W), still channels-last, so that each picture is one plain copy."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def _open(data: bytes) -> Image.Image:
    """Reads the header. Our size limit takes the place of Pillow's, which is one for the whole process."""
    formats = (*_FORMATS, "HEIF") if _is_heif(data) and _heif_reader() else _FORMATS
    with _OPENING:
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(io.BytesIO(data), formats=formats)
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _is_heif(start: bytes) -> bool:
    """Phones save these as `.heic`, and sometimes as `.jpg`."""
    return start[4:8] == b"ftyp" and start[8:12] in (b"heic", b"heix", b"heim", b"heis", b"mif1")


@functools.cache
def _heif_reader() -> bool:
    """It is optional, because its wheels bundle a codec under the GPL."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener()
    return True


def _unknown_format(data: bytes) -> str:
    if _is_heif(data) and not _heif_reader():
        return "HEIC needs one more package: `pip install pillow-heif`"
    return f"it is {LFS_ADVICE}" if data.startswith(LFS_POINTER) else "not a known image format"


def _orientation(image: Image.Image) -> Any:
    if not image.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}:
        return 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return image.getexif().get(0x0112)
        except _DAMAGE:
            return 1  # viewers show a picture whose metadata is broken


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these to white
        values = np.asarray(image, dtype=np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        grey = np.nan_to_num(values * (255 / top)).clip(0, 255).round()
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        managed = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        image = managed or image
    return image if image.mode == "RGB" else image.convert("RGB")
