"""Decoding images as a viewer would show them."""

import io
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps

from ...core.errors import InputError
from ..model import Image


def decode(image: Image, mode: str) -> PIL.Image.Image:
    """Read an image upright and in this mode, on white where it is transparent."""
    try:
        with PIL.Image.open(image if isinstance(image, Path) else io.BytesIO(image)) as opened:
            opened.load()
            PIL.ImageOps.exif_transpose(opened, in_place=True)
            return _opaque(_eight_bit(opened)).convert(mode)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise InputError(f"the image cannot be read ({reason}). Replace or remove it.") from error


def _eight_bit(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scale 16-bit pixels down, where `convert` would clip nearly all of them to white."""
    if not image.mode.startswith("I;16"):
        return image
    return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _opaque(image: PIL.Image.Image) -> PIL.Image.Image:
    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))
