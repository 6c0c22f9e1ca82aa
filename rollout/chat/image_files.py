"""An image as the bytes of a file that every engine decodes to the same pixels. Pillow is imported only for this."""

import io
import sys
import warnings
from typing import Any

from rollout.errors import EpisodeError
from rollout.limits import IMAGE_BYTES, IMAGE_PIXELS

_READ = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_KEPT = ("PNG", "JPEG", "WEBP")
_ORIENTATION = 0x0112  # the EXIF tag by which a camera asks for its picture to be turned
PREVIEW_PIXELS = 448  # along the longer side


def is_pillow(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def open_image(file: bytes) -> Any:
    """Only the header is read, until the pixels are needed."""
    try:
        from PIL import Image
    except ImportError:
        raise EpisodeError("Images need Pillow. Run: pip install pillow") from None
    with warnings.catch_warnings(action="ignore"):  # of a large size, for which we have our own limit
        return Image.open(io.BytesIO(file), formats=_READ)


def plain_file(given: Any) -> bytes:
    """From a file's bytes or a Pillow image. A file is kept as it is, unless decoders could disagree about it.

    They disagree about transparency, a camera's orientation and unusual colour modes. Such an image is turned
    upright, laid on white, and saved as a PNG.
    """
    is_file = isinstance(given, bytes)
    if is_file and len(given) > IMAGE_BYTES:
        raise EpisodeError(f"An image has over {IMAGE_BYTES:,} bytes, which is the limit. Scale it down")
    try:
        image = open_image(given) if is_file else given
        if not 0 < image.width * image.height <= IMAGE_PIXELS:
            raise EpisodeError(
                f"An image has {image.width:,} x {image.height:,} pixels, and the limit is {IMAGE_PIXELS:,}. "
                "Scale it down"
            )
        if (
            getattr(image, "is_animated", False) and image.format != "MPO"
        ):  # an MPO is a photo with its previews
            raise EpisodeError("An image has several frames. Give each as an image of its own")
        is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
        if is_file and image.format in _KEPT and is_plain and image.getexif().get(_ORIENTATION, 1) == 1:
            # Decoding finds any damage. A JPEG can be decoded at an eighth of its size, which is quicker.
            image.draft(None, (1, 1))
            image.load()
            return bytes(given)
        return _saved(_upright_on_white(image), "PNG", compress_level=1)
    except EpisodeError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        reason = "" if type(error).__name__ == "UnidentifiedImageError" else f" ({str(error)[:200]})"
        raise EpisodeError(
            f"An image cannot be read{reason}. Give a whole file, of {', '.join(_READ)}"
        ) from None


def preview(file: bytes) -> bytes:
    """A small JPEG, for people."""
    if (image := open_image(file)).format == "JPEG" and max(image.size) <= PREVIEW_PIXELS:
        return file
    image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
    return _saved(image, "JPEG", quality=80)


def _upright_on_white(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting it would make all but the darkest pixels white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    plain = image.convert("RGB")
    plain.info = {}
    return plain


def _saved(image: Any, kind: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
