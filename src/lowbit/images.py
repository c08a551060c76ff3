"""Read an image as a viewer would show it."""

import io
import os
from contextlib import suppress
from http.client import HTTPException
from urllib.request import Request, urlopen

from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 64_000_000
MAX_BYTES = 128 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some of Pillow's others start programs
TIMEOUT_SECONDS = 30


def load(source: str | os.PathLike, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decode a file, or what an http or https address holds. The address is trusted: this is not for servers."""
    name = os.fspath(source)
    try:
        if name.lower().startswith(("http://", "https://")):
            stream = urlopen(Request(name, headers={"User-Agent": "lowbit"}), timeout=TIMEOUT_SECONDS)
        else:
            stream = open(name, "rb")  # noqa: SIM115
        with stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, HTTPException) as error:
        raise OSError(f"Cannot read the image {name}: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name}: The file is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        return decode(data, max_pixels)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def decode(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """An RGB image. Raises `ValueError` for one that is unreadable, or too large by its header."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"The image is over the limit of {max_pixels:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError) as error:
        raise ValueError(f"This is not an image in one of the formats {', '.join(FORMATS)}.") from error
    return as_seen(image, max_pixels)


def as_seen(image: Image.Image, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The picture upright, in 8-bit sRGB, on white where it is transparent."""
    width, height = image.size
    if not 0 < width * height <= max_pixels:
        raise ValueError(f"The image is {width} x {height}, but must have 1 to {max_pixels:,} pixels. Scale it.")
    try:
        image = ImageOps.exif_transpose(image)  # this reads the pixels
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"The image is damaged: {error}.") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values to 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        flat = Image.new("RGB", image.size, "white")
        flat.paste(_in_srgb(image), mask=image)
        return flat
    return _in_srgb(image)


def _in_srgb(image: Image.Image) -> Image.Image:
    if profile := image.info.pop("icc_profile", None):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that is damaged or does not fit
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            assert converted is not None
            converted.info.clear()
            return converted
    return image if image.mode == "RGB" else image.convert("RGB")
