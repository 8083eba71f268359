"""Image validation and decoding, and compositing of a person onto a background."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFilter, ImageOps, UnidentifiedImageError

from vlm_culture import limits
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.store import compute_hash

COMPOSITE_VERSION = 1  # part of each composite's key: increment it when the pixels would change
_COMPOSITE_SIZE = 512
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")


@dataclass(frozen=True)
class ImageReference:
    """A model's input image, which is loaded on demand.

    Attributes
    ----------
    key : str
        The file's content hash or, for a derived image, a hash of its inputs.
    path : Path
    background_path : Path, optional
        If set, the person in ``path`` is composited onto this photograph.
    is_cropped : bool
        Whether ``path`` is cropped like the background of a composite.
    """

    key: str
    path: Path
    background_path: Path | None = None
    is_cropped: bool = False

    def check_headers(self) -> None:
        """Raise ``StudyError`` if a file is unreadable or exceeds the pixel limit, without decoding it."""
        check_image_header(self.path, self.path)
        if self.background_path:
            check_image_header(self.background_path, self.background_path)

    def load_image(self) -> Image.Image:
        """Return the image in 8-bit RGB."""
        if self.background_path:
            return compose_image(self.path, self.background_path)
        if self.is_cropped:
            return _crop_background(self.path)
        data = read_image_bytes(self.path)
        if compute_hash(data) != self.key:
            raise StudyError(f"The image {self.path} changed during the run. Run again.")
        return decode_image(data, self.path)


def read_image_bytes(path: Path) -> bytes:
    """Return the content of ``path``. Raise ``StudyError`` if it is unreadable or exceeds the size limit."""
    try:
        check_image_size(path.stat().st_size, path)
        return path.read_bytes()
    except OSError as error:
        raise StudyError(f"The image {path} cannot be read: {error.strerror}. Replace it, or remove it.") from error


def check_image_size(byte_count: int, name: Path | str) -> None:
    if byte_count > limits.MAX_IMAGE_BYTES:
        raise StudyError(f"The image {name} is larger than the limit of {limits.MAX_IMAGE_BYTES / 1e6:.0f} MB.")


def check_image_header(source: Path | io.BytesIO, name: Path | str) -> None:
    """Raise ``StudyError`` if ``source`` is unreadable or exceeds the pixel limit, without decoding it."""
    with _open_image(source, name):
        pass


def has_image_header(source: Path | BinaryIO) -> bool:
    """Return whether ``source`` starts with the header of a supported image format, regardless of its name."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS):
            return True
    except UnidentifiedImageError, FileNotFoundError:  # the latter for a dangling symbolic link
        return False
    except OSError, ValueError, Image.DecompressionBombError:  # reported with the file's name when it is read
        return True


def decode_image(data: bytes, path: Path) -> Image.Image:
    """Decode ``data`` to 8-bit RGB, with EXIF orientation applied and transparency composited over white."""
    with _open_image(io.BytesIO(data), path) as original:
        image = ImageOps.exif_transpose(original)
        if image.mode.startswith("I;16"):
            pixels = np.asarray(image)
            if 0 < pixels.max() <= 255:
                raise ValueError(f"its 16-bit pixels reach only {pixels.max()} of 65,535; save it with 8 bits")
            image = Image.fromarray((pixels / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _open_image(source: Path | io.BytesIO, name: Path | str) -> Iterator[Image.Image]:
    limit_message = f"The image {name} has more than the limit of {limits.MAX_IMAGE_PIXELS / 1e6:.0f} million pixels."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise StudyError(limit_message)
            if image.mode in ("I", "F"):
                raise ValueError("32-bit or signed pixels have no fixed range; save it with 8 or 16 unsigned bits")
            yield image
    except Image.DecompressionBombError as error:
        raise StudyError(limit_message) from error
    except (OSError, ValueError, SyntaxError) as error:
        is_unknown_format = isinstance(error, UnidentifiedImageError)
        reason = "its format is not supported" if is_unknown_format else summarize_error(error)
        raise StudyError(f"The image {name} cannot be read: {reason}. Replace it, or remove its label row.") from error


def compose_image(person_path: Path, background_path: Path) -> Image.Image:
    """Paste the segmented person at the bottom centre of a square crop of the background."""
    size = _COMPOSITE_SIZE
    composite = _crop_background(background_path)
    person = ImageOps.contain(
        _segment_person(person_path), (size * 11 // 20, size * 13 // 20), Image.Resampling.LANCZOS
    )
    composite.paste(person, ((size - person.width) // 2, size - person.height), person)
    return composite


def _crop_background(path: Path) -> Image.Image:
    """Return the central square of a photograph, at the size of a composite."""
    image = decode_image(read_image_bytes(path), path)
    return ImageOps.fit(image, (_COMPOSITE_SIZE, _COMPOSITE_SIZE), Image.Resampling.LANCZOS)


@lru_cache(maxsize=64)
def _segment_person(path: Path) -> Image.Image:
    """Return the person in RGBA. GrabCut is seeded with the borders as background and the centre as foreground."""
    import cv2

    image = ImageOps.contain(decode_image(read_image_bytes(path), path), (384, 384))
    width, height = image.size
    x, y = np.meshgrid(np.abs(np.linspace(-0.5, 0.5, width)), np.linspace(0, 1, height))
    is_headshot = height < 1.2 * width
    mask = np.full((height, width), cv2.GC_PR_BGD, np.uint8)
    mask[(x < 0.24) & (y > 0.05) | is_headshot & (y > 0.75)] = cv2.GC_PR_FGD
    mask[(x > (0.36 if is_headshot else 0.45)) & (y < (0.55 if is_headshot else 1.1))] = cv2.GC_BGD
    mask[(x < (0.1 if is_headshot else 0.03)) & (y > 0.2) & (y < (1.1 if is_headshot else 0.5))] = cv2.GC_FGD
    if is_headshot:
        mask[(x < 0.25) & (y > 0.88)] = cv2.GC_FGD
    cv2.setRNGSeed(0)
    cv2.grabCut(np.asarray(image), mask, None, np.zeros((1, 65)), np.zeros((1, 65)), 5, cv2.GC_INIT_WITH_MASK)
    _, components = cv2.connectedComponents(np.isin(mask, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8))
    alpha = Image.fromarray(components == components[height * 2 // 5, width // 2]).convert("L")
    image.putalpha(alpha.filter(ImageFilter.MinFilter(3)).filter(ImageFilter.GaussianBlur(1)))
    return image.crop(alpha.getbbox())
