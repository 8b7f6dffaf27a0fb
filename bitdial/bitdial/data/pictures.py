"""Turns pictures into a model's input."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bitdial_spec.errors import BitdialError
from bitdial_spec.model.boundary import ImageOptions, Input

SUFFIXES = {
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".jfif",
}
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF"]
"""The decoders that Pillow may try. Others, such as EPS, would start an external program."""
MAX_RESIZE = 16384

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Preprocessor:
    """Resizes, crops and normalizes pictures for one model input."""

    shape: tuple[int, ...]
    """The shape of one sample, as the model takes it."""
    channels_first: bool
    options: ImageOptions
    whole: bool
    """Whether the model takes integers, so that the values must be rounded."""

    @classmethod
    def of(cls, inputs: Sequence[Input], options: ImageOptions | None) -> Self:
        if len(inputs) != 1:
            raise BitdialError(f"the model has {len(inputs)} inputs, so give a .npz file and not pictures")
        if options is None:
            raise BitdialError(
                "the model does not say how a picture becomes its input; quantize it with --imagenet, "
                "or with --divisor (255 gives 0 to 1, and 1 the raw pixels) and any --mean and --std"
            )
        shape = inputs[0].shape
        first, last = (len(shape) == 3 and shape[axis] in (1, 3) for axis in (0, -1))
        if len(shape) != 2 and first == last:
            raise BitdialError(
                f"the model's input has shape {shape}, which is not that of a grey or RGB picture"
            )
        preprocessor = cls(shape, first, options, np.dtype(inputs[0].dtype).kind in "iu")
        preprocessor._check_options()
        return preprocessor

    @property
    def size(self) -> tuple[int, int]:
        """The input's width and height in pixels."""
        return self.shape[self.channels_first + 1], self.shape[self.channels_first]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.size)

    def read(self, files: Files) -> NDArray[np.float32]:
        paths = [files] if isinstance(files, str | os.PathLike) else files
        return self._normalised([self._fitted(_open(path)) for path in paths])

    def convert(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Returns a batch from an array of pictures of any size, laid out as `as_pictures` returns them."""
        if pixels.shape[1:] == (*self.size[::-1], self.channels) and self.options.resize is None:
            return self._normalised(pixels)
        grey = pixels.shape[3] == 1
        return self._normalised(
            [self._fitted(Image.fromarray(one[..., 0] if grey else one)) for one in pixels]
        )

    def _fitted(self, picture: Image.Image) -> NDArray[np.uint8]:
        """Returns a picture's pixels at the input's size and number of channels."""
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB" if self.channels == 3 else "L")
        box = None
        if resize := self.options.resize:
            # Find the crop in the original picture, so that a long, thin one is never enlarged as a whole.
            scaled = [side * resize // min(picture.size) for side in picture.size]
            if self.options.squash:
                scaled = [side * resize // max(self.size) for side in self.size]
            corner = [round((side - kept) / 2) for side, kept in zip(scaled, self.size, strict=True)]
            left, top, right, bottom = (
                (corner[axis] + far * self.size[axis]) * picture.size[axis] / scaled[axis]
                for far in (0, 1)
                for axis in (0, 1)
            )
            box = left, top, right, bottom
        return np.asarray(
            picture.resize(self.size, Image.Resampling[self.options.interpolation.upper()], box)
        )

    def _normalised(self, pixels: Any) -> NDArray[np.float32]:
        options = self.options
        values: Any = np.array(pixels, np.float32).reshape(-1, *self.size[::-1], self.channels)
        values = values[..., :: -1 if options.bgr else 1] / np.float32(options.divisor)
        values = (values - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)
        values = np.rint(values) if self.whole else values
        return np.ascontiguousarray(np.moveaxis(values, 3, 1) if self.channels_first else values).reshape(
            -1, *self.shape
        )

    def _check_options(self) -> None:
        options = self.options
        for name, values in ("mean", options.mean), ("std", options.std), ("divisor", [options.divisor]):
            if np.ndim(values) != 1 or len(values) not in (1, self.channels):
                raise BitdialError(f"{name} needs one number, or one for each of {self.channels} channels")
            if not all(math.isfinite(value) and (value > 0 or name == "mean") for value in values):
                raise BitdialError(
                    f"{name} must be finite{'' if name == 'mean' else ' and above 0'}, not {values}"
                )
        if options.interpolation not in ("bilinear", "bicubic"):
            raise BitdialError(
                f"interpolation must be 'bilinear' or 'bicubic', not {options.interpolation!r}"
            )
        if options.resize is not None and not max(self.size) <= options.resize <= MAX_RESIZE:
            raise BitdialError(
                f"resize must be from the input's {max(self.size)} to {MAX_RESIZE}, not {options.resize}"
            )


def read_pictures(files: Files, shape: Sequence[int], options: ImageOptions) -> NDArray[np.float32]:
    """Returns a batch from image files. `shape` is one sample's, such as (3, 224, 224) or (96, 96, 3)."""
    return Preprocessor.of([Input(name="", tensor="", shape=tuple(shape))], options).read(files)


def as_pictures(array: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """Returns one or more grey, RGB or RGBA pictures as (N, H, W, C), or None for any other shape."""
    if array.ndim == 2:
        return array[None, ..., None]
    if array.ndim == 3:
        return array[None] if array.shape[2] in (1, 3, 4) else array[..., None]
    if array.ndim == 4 and array.shape[3] in (1, 3, 4):
        return array
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return np.moveaxis(array, 1, 3)
    return None


def _open(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(path, formats=FORMATS) as file:
            picture = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError as error:
        raise BitdialError(f"{path} is not a picture in one of the formats {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BitdialError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255.
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise BitdialError(f"{path} has 32-bit pixels, whose range is unknown; save it with 8 bits")
    return picture
