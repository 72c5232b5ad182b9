"""Checks, hashes and decodes one image: an encoded file, a PIL image or an array."""

import hashlib
import io
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_IMAGE_PIXELS = 8192 * 8192
# Pillow's other formats include EPS, which it decodes by running Ghostscript.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
CHANNEL_COUNT = 3

# A caller's PIL image may be loaded lazily, which is not thread-safe.
_LOAD_LOCK = threading.Lock()


class ImageSource:
    """An image whose size has been checked. Creating it decodes no pixels."""

    def __init__(self, source: Any) -> None:
        self._file_bytes = source if isinstance(source, bytes) else None
        self._pixels: Image.Image | Tensor
        if isinstance(source, bytes):
            self._pixels = _open_file(source)
        elif isinstance(source, Image.Image):
            self._pixels = source
        elif isinstance(source, np.ndarray | Tensor):
            self._pixels = _convert_array(source)
        else:
            raise ValueError(
                "expected a PIL image, an array, a file's bytes, base64, a path or a URL, "
                f"not {type(source).__name__}"
            )
        pixels = self._pixels
        width, height = pixels.size if isinstance(pixels, Image.Image) else pixels.shape[:0:-1]
        check_image_size(width, height)
        self.pixel_count = width * height

    def compute_hash(self) -> bytes:
        pixels = self._pixels
        if self._file_bytes is not None:
            return _hash_data("file", self._file_bytes)
        if isinstance(pixels, Tensor):
            return _hash_data((pixels.dtype, pixels.shape), pixels.contiguous().numpy().data)
        image = self.decode_pixels()
        assert isinstance(image, Image.Image)
        # A palette is not part of `tobytes`.
        colors = image if image.mode == "RGB" else image.convert("RGBA")
        return _hash_data((image.mode, image.size), colors.tobytes())

    def decode_pixels(self) -> Image.Image | Tensor:
        """Return a PIL image, or a [channels, height, width] tensor."""
        pixels = self._pixels
        if isinstance(pixels, Tensor):
            if pixels.is_floating_point() and not pixels.isfinite().all():
                raise ValueError("the array has values that are NaN or infinite")
            return pixels
        try:
            if self._file_bytes is not None:
                return ImageOps.exif_transpose(pixels).convert("RGB")  # as transformers does
            with _LOAD_LOCK:
                pixels.load()
        except Exception as error:  # Pillow's decoders raise several unrelated classes.
            raise ValueError(f"the file is damaged: {error}") from None
        return pixels

    def get_processor_arguments(self) -> dict[str, Any]:
        pixels = self.decode_pixels()
        check_pixel_scale([pixels])
        return {"images": [[pixels]]}


def check_pixel_scale(frames: Sequence[Image.Image | Tensor]) -> None:
    """Reject arrays that are already divided by 255, which the processor would turn black."""
    arrays = [frame for frame in frames if isinstance(frame, Tensor) and frame.is_floating_point()]
    is_at_most_one = len(arrays) == len(frames) and all(array.max() <= 1 for array in arrays)
    if is_at_most_one and any(array.frac().any() for array in arrays):
        raise ValueError("the array has fractions and no value above 1: expected 0 to 255")


def check_image_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise ValueError(
            f"its size is {width} x {height}, but must be 1 to {MAX_IMAGE_PIXELS:,} pixels"
        )


def _open_file(data: bytes) -> Image.Image:
    """Read only the header."""
    try:
        return Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"its size exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # Pillow's parsers raise several unrelated classes.
        raise ValueError(f"the file is damaged, or not one of {IMAGE_FORMATS}") from None


def _convert_array(array: np.ndarray | Tensor) -> Tensor:
    """Return [channels, height, width] on the host."""
    try:
        # Torch cannot share the memory of an array that is read-only or has negative strides.
        pixels = array if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    except TypeError as error:
        raise ValueError(f"the array's dtype is not supported: {error}") from None
    if pixels.ndim != 3 or CHANNEL_COUNT not in (pixels.shape[0], pixels.shape[2]):
        raise ValueError(
            f"the array has shape {tuple(pixels.shape)}: expected [height, width, 3] or "
            "[3, height, width]"
        )
    pixels = pixels.detach().to(
        "cpu", torch.uint8 if pixels.dtype == torch.uint8 else torch.float32
    )
    return pixels if len(pixels) == CHANNEL_COUNT else pixels.permute(2, 0, 1)


def _hash_data(description: object, data: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(repr(description).encode())
    digest.update(data)
    return digest.digest()
