"""Reading image files as a viewer shows them: upright, in RGB, and on white where they are transparent."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mindtrain.data.fields import BadRecord
from mindtrain.limits import IMAGE_BYTES, IMAGE_PIXELS, IMAGE_SIDE

# Pillow reads more formats than these, but it hands some of them to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_END_OF_JPEG = b"\xff\xd9"

# Our own limit, IMAGE_PIXELS, is lower than Pillow's.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    advice = f"the limit is {IMAGE_PIXELS:,}. Scale it down"
    try:
        if not path.is_file():
            raise BadRecord(f"there is no image file '{path}'")
        if (size := path.stat().st_size) > IMAGE_BYTES:
            raise BadRecord(f"'{path}' has {size:,} bytes, and the limit is {IMAGE_BYTES:,}. Scale it down")
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > IMAGE_PIXELS:
                raise BadRecord(f"'{path}' has {image.width} x {image.height} pixels, and {advice}")
            if max(image.size) > IMAGE_SIDE:
                size_said = f"'{path}' has {image.width} x {image.height} pixels"
                raise BadRecord(f"{size_said}, and the limit on a side is {IMAGE_SIDE:,}. Scale it down")
            if image.mode in ("F", "LAB"):
                raise BadRecord(f"'{path}' has float or Lab pixels. Save it as RGB")
            yield image
    except BadRecord:
        raise
    except Image.DecompressionBombError:
        raise BadRecord(f"'{path}' has too many pixels: {advice}") from None
    except UnidentifiedImageError:
        raise BadRecord(f"'{path}' is damaged, or is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of exception.
        raise BadRecord(f"'{path}' cannot be read: {error}") from None


def check_image(path: Path) -> None:
    """Refuse a file that is absent, too large or cut short. A JPEG or PNG that is whole need not be decoded."""
    with _opened(path) as image:
        if image.format == "PNG":
            image.verify()
        elif image.format != "JPEG" or _last_bytes(path, len(_END_OF_JPEG)) != _END_OF_JPEG:
            image.load()


def _last_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(-count, 2)
        return file.read()


def read_image(path: Path) -> Image.Image:
    """Return the image, or an animation's first frame."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # These are 16-bit grey pixels, which Pillow would clip to white.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
