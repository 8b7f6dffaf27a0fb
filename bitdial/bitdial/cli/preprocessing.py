"""The options that say how a picture becomes a model's input."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from .options import NumberList, combined, one_of

if TYPE_CHECKING:
    from bitdial_spec.model.boundary import ImageOptions

IMAGENET: dict[str, Any] = {"divisor": 255.0, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

_options = combined(
    click.option(
        "--resize", type=int, metavar="N", help="Pictures: scale the short side to N and crop the centre."
    ),
    click.option("--squash", is_flag=True, help="Pictures: --resize scales both sides to N."),
    click.option(
        "--interpolation",
        type=one_of("bilinear", "bicubic"),
        help="Pictures: how to scale; bilinear unless given.",
    ),
    click.option(
        "--divisor",
        type=float,
        help="Pictures: the input is (pixel / divisor - mean) / std; 255 unless given.",
    ),
    click.option(
        "--mean", type=NumberList(click.FLOAT), help="Pictures: one number, or one for each channel."
    ),
    click.option(
        "--std", type=NumberList(click.FLOAT), help="Pictures: one number, or one for each channel."
    ),
    click.option("--bgr", is_flag=True, help="Pictures: the model takes blue first."),
    click.option("--imagenet", is_flag=True, help="Pictures: ImageNet's divisor, mean and std."),
)


def image_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds these options to a command, and passes on those that were used as `pictures`."""

    @_options
    @functools.wraps(function)
    def command(*, imagenet: bool, **options: Any) -> Any:
        values = {
            name: options.pop(name)
            for name in ("resize", "squash", "interpolation", "divisor", "mean", "std", "bgr")
        }
        given = {name: value for name, value in values.items() if value is not None and value is not False}
        return function(pictures=IMAGENET | given if imagenet else given, **options)

    return command


def describe(images: ImageOptions) -> str:
    mean, std = (",".join(f"{value:g}" for value in values) for values in (images.mean, images.std))
    sides = "both sides" if images.squash else "short side"
    fitting = f"{sides} to {images.resize}, centre crop" if images.resize else "stretched to fit"
    fitting += ", bicubic" * (images.interpolation == "bicubic")
    return f"{fitting}, {'BGR' if images.bgr else 'RGB'}, (pixel / {images.divisor:g} - {mean}) / {std}"
