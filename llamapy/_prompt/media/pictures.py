"""Images, as a viewer would show them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200  # the engine would stretch a thinner strip to gigabytes

# Some others are decoded by running a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def pixels(data: bytes, name: str) -> NDArray[np.uint8]:
    """Decode an image's first frame to rows of RGB. Raises `ValueError`."""
    with _decoding(name):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    return np.asarray(_as_seen(image, name))


def as_file(value: Any, name: str) -> bytes:
    """Write a PIL image or an array as a file that is quick to read. Raises `TypeError` and `ValueError`."""
    if not isinstance(value, Image.Image):
        if not hasattr(value, "__array__"):
            raise TypeError(
                f"{name} must be a Path, a file's bytes, a PIL image or an array, not {type(value).__name__}"
            )
        value = _from_array(np.asarray(value), name)
    file = io.BytesIO()
    _as_seen(value, name).save(file, "PPM")
    return file.getvalue()


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{name} has too many pixels; the limit is {MAX_PIXELS:,}") from None
    except Exception as error:  # each of Pillow's decoders has exceptions of its own
        raise ValueError(f"{name} is damaged: {error}") from None


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{name} has {width:,} by {height:,} pixels; the limit is {MAX_PIXELS:,} in all")
    if not min(width, height) or max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(
            f"{name} has {width:,} by {height:,} pixels; one side may be at most {MAX_ASPECT} times the other"
        )


def _from_array(array: NDArray[Any], name: str) -> Image.Image:
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise ValueError(
            f"{name} has the shape {array.shape}, not (height, width) or (height, width, 1 to 4)"
        )
    _check_size(array.shape[1], array.shape[0], name)
    white = 65535 if array.dtype == np.uint16 else 1 if array.dtype.kind in "fb" else 255
    if array.dtype.kind not in "fbiu" or not 0 <= array.min() <= array.max() <= white:
        raise ValueError(f"{name} is an array of {array.dtype}, and must hold numbers from 0 to {white}")
    return Image.fromarray(_bytes(array[..., 0] if array.shape[2:] == (1,) else array, white))


def _bytes(array: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled = array if white == 255 else np.rint(array.astype(np.float32) * (255 / white))
    return np.asarray(np.clip(scaled, 0, 255), np.uint8)


def _as_seen(image: Image.Image, name: str) -> Image.Image:
    """Set an image upright, in sRGB, and on white."""
    _check_size(*image.size, name)
    with _decoding(name):
        image.load()
        profile, turn = image.info.get("icc_profile"), _turn_of(image)
        if image.mode[0] in "IF":
            image = _from_deep_grey(image)
        if turn is not None:
            image = image.transpose(turn)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colour = image if image.mode == "CMYK" else image.convert("RGBA" if alpha else "RGB").convert("RGB")
        if profile:
            with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a profile that does not fit
                source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
                colour = ImageCms.profileToProfile(colour, source, target, outputMode="RGB") or colour
        colour = colour.convert("RGB")
        return Image.composite(colour, Image.new("RGB", colour.size, "white"), alpha) if alpha else colour


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Return what sets a photo upright.

    `ImageOps.exif_transpose` also rewrites the other tags, and fails on a bad one.
    """
    with suppress(Exception):  # viewers ignore EXIF that they cannot read
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Scale a 16-bit grey image to 8 bits.

    Pillow's own conversion clips at 255, which leaves nearly all of a 16-bit image white.
    """
    values = np.asarray(image)
    top = values.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        white = 65535
    else:  # these modes do not say what white is, so take the least usual value that holds the picture
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((each for each in usual if top <= each), top)
    grey = _bytes(values, white)
    grey[values == image.info.get("transparency")] = 255
    return Image.fromarray(grey)
