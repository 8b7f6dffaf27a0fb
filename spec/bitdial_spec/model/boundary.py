"""How the user's arrays map to the core's tensors and back, as plain data."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..layers import Record


class Input(Record, frozen=True, kw_only=True):
    """An array that the user passes in or the prelude makes, and how it becomes a tensor of the core.

    One sample becomes `sample.reshape(split).transpose(order).reshape(the tensor's shape) * gain + offset`.
    """

    name: str
    tensor: str
    shape: tuple[int, ...]
    """The shape of one sample in the source model, without the batch axis."""
    dtype: str = "float32"
    """The source model's type, as NumPy names it. An integer input takes whole numbers in its range."""
    split: tuple[int, ...] = ()
    """This and `order` are empty if the elements are already in the tensor's order."""
    order: tuple[int, ...] = ()
    gain: tuple[float, ...] = (1.0,)
    """This and `offset` each hold one number, or one for each channel of the tensor."""
    offset: tuple[float, ...] = (0.0,)


class Output(Record, frozen=True, kw_only=True):
    """A tensor that the host reads from the core.

    Post-processing steps refer to its real values, (height, width, channels), by the tensor's name.
    """

    tensor: str


class Step(Record, frozen=True, kw_only=True):
    """One float32 operation of the host on one sample. `bitdial_spec.host.operations` defines them."""

    op: str
    sources: tuple[str, ...]
    target: str
    numbers: tuple[int, ...] = ()
    """The axes, shape or indices that the operation needs."""


class Result(Record, frozen=True, kw_only=True):
    """An array that is returned to the user."""

    name: str
    value: str
    """The name of an output's tensor or of a step's target."""
    shape: tuple[int, ...]
    """The shape for a batch of one. The samples of a larger batch are joined along `batch_axis`."""
    batch_axis: int = 0
    dtype: str = "float32"


class ImageOptions(Record, frozen=True, kw_only=True):
    """How a picture becomes an input: resize, centre crop, then `(pixel / divisor - mean) / std`."""

    resize: int | None = None
    """The length that the short side is scaled to before the crop. None stretches to the input's size."""
    divisor: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    squash: bool = False
    """Whether `resize` applies to both sides of a picture, which changes its proportions."""


class Prelude(Record, frozen=True, kw_only=True):
    """What the host computes before the core runs: embedding lookups, and attention masks.

    The name of each of the boundary's `inputs` is that of an argument or of a step's target.
    """

    arguments: tuple[Input, ...]
    """The arrays that the user passes in. Only their names, shapes and types count.

    The steps see each as a batch of one.
    """
    steps: tuple[Step, ...]
    constants: dict[str, NDArray[np.float32]]


class Boundary(Record, frozen=True, kw_only=True):
    """Everything that the host does before and after the core runs."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    results: tuple[Result, ...]
    tail: tuple[Step, ...] = ()
    """The post-processing: the steps that compute the results from the outputs, in order."""
    constants: dict[str, NDArray[np.float32]] = {}  # noqa: RUF012
    """The constant operands of those steps."""
    images: ImageOptions | None = None
    prelude: Prelude | None = None
    cut: tuple[str, ...] = ()
    """The names at which the source model was cut, if it was. A float model is compared up to them."""
    classes: tuple[str, ...] = ()
    """A classifier's names for its classes, if its source has them."""

    @property
    def arguments(self) -> tuple[Input, ...]:
        """The arrays that the user passes in. Without a prelude, they are the core's inputs."""
        return self.prelude.arguments if self.prelude else self.inputs


def plain_boundary(inputs: dict[str, tuple[int, ...]], outputs: dict[str, tuple[int, ...]]) -> Boundary:
    """Returns a boundary at which the user's arrays are the named tensors themselves, as (N, H, W, C)."""
    return Boundary(
        inputs=tuple(Input(name=name, tensor=name, shape=shape) for name, shape in inputs.items()),
        outputs=tuple(Output(tensor=name) for name in outputs),
        results=tuple(Result(name=name, value=name, shape=(1, *shape)) for name, shape in outputs.items()),
    )
