"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bitdial_spec.errors import BitdialError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)


class NumberList(click.ParamType):
    """An option whose value is a tuple of numbers, written with commas."""

    name = "N[,N...]"

    def __init__(self, kind: click.ParamType) -> None:
        self._kind = kind

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        return tuple(self._kind.convert(part, param, ctx) for part in value.split(","))


def parse_bits(text: str) -> int | str | dict[str, int]:
    """Parses `4`, the name of a profile or a cascade, or `LAYER=4,LAYER=2`."""
    try:
        if "=" in text:
            pairs = (part.rpartition("=") for part in text.split(","))
            return {name.strip(): int(width) for name, _, width in pairs}
        return int(text) if text.strip().lstrip("-").isdecimal() else text
    except ValueError as error:
        raise BitdialError(f"widths by layer are written LAYER=4,LAYER=2, not {text!r}") from error


def parse_bits_list(text: str) -> list[int | str | dict[str, int]]:
    """Parses several bit widths and names, or one set of bit widths by layer."""
    return [parse_bits(part.strip()) for part in ([text] if "=" in text else text.split(","))]


def check_output(path: Path, *inputs: str | os.PathLike[str] | None) -> None:
    """Refuses, before any work, a file that cannot be written or that the command reads."""
    if path.is_dir():
        raise BitdialError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BitdialError(f"cannot write {path}: its folder is missing or read-only")
    files = [str(name) for name in inputs if name]
    files += [name.rpartition(":")[0] for name in files]  # FILE.npz:ARRAY
    if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in files):
        raise BitdialError(f"{path} is one of this command's inputs; write to another file")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that the user typed, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def one_of(*names: str) -> click.ParamType:
    return click.Choice(names, case_sensitive=False)


def combined(*decorators: Decorator) -> Decorator:
    """Returns one decorator that applies all of these, as if they were stacked in this order."""

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def device_option(default: str) -> Decorator:
    return click.option(
        "--device",
        "target",
        metavar="NAME",
        default=default,
        help="sim (the RTL), golden, a serial port or a UIO device.",
    )


model_argument = click.argument("model_file", metavar="MODEL", type=PATH)
config_option = click.option(
    "--config", metavar="NAME", help="A preset's name or a TOML file.  [default: reference]"
)
limit_option = click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="Use N samples, spread evenly over those given."
)
force_option = click.option("--force", is_flag=True, help="Allow widths that have collapsed.")
classes_option = click.option("--classes", "classes_file", type=PATH, help="The classes' names, one a line.")
module_options = combined(
    click.option("--module", metavar="FILE.py:NAME", help="Run this code to make a torch.nn.Module."),
    click.option("--weights", type=PATH, help="Its state_dict: .safetensors, or a .pt file of tensors only."),
)
labels_option = click.option(
    "--labels", "labels_file", metavar="FILE", help="A table of file names and labels, or a .npy file."
)
model_output_option = click.option(
    "-o", "--output", type=PATH, required=True, help="The .bitdial file to write."
)
evaluation_options = combined(
    labels_option,
    classes_option,
    click.option("--float", "source", type=PATH, metavar="SOURCE", help="The float model to compare with."),
    module_options,
    limit_option,
)
source_options = combined(
    click.argument("source", metavar="[SOURCE]", type=PATH, required=False),
    module_options,
    click.option(
        "--input-shape",
        "shapes",
        type=NumberList(click.IntRange(1, 1 << 24)),
        multiple=True,
        help="One sample's shape, for each input whose model does not state it.",
    ),
    click.option(
        "--outputs",
        metavar="NAME[,NAME...]",
        multiple=True,
        callback=lambda _, __, lists: tuple(name for names in lists for name in names.split(",")),
        help="Stop at these inner tensors or submodules, and return them.",
    ),
)
board_options = combined(
    click.option(
        "--board",
        "board_name",
        metavar="NAME",
        required=True,
        help="Such as ulx3s-85f, or FILE.py:NAME.",
    ),
    click.option("--config", metavar="NAME", help="A preset's name or a TOML file.  [default: the board's]"),
    click.option(
        "--mhz", type=float, help="The clock, rounded down to what the PLL can make.  [default: the board's]"
    ),
    click.option("--baud", type=int, help="The serial link's rate.  [default: 3000000]"),
)
