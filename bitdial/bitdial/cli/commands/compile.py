import dataclasses
from pathlib import Path

import click

from ..options import PATH, config_option, force_option, model_argument, parse_bits_list
from ..output import Report, reports, table


@click.command("compile")
@model_argument
@config_option
@click.option("--bits", default="8,4,2", help="The widths or profiles to estimate.")
@click.option(
    "--batch", type=click.IntRange(1), default=1, metavar="N", help="Samples for each start command."
)
@click.option(
    "-o", "--output", type=PATH, metavar="DIR", help="Write the memory image, its header and the C driver."
)
@force_option
@reports
def command(
    model_file: Path, config: str | None, bits: str, batch: int, output: Path | None, force: bool
) -> Report:
    """List what runs where, estimate the cycles, and export for C."""
    from bitdial import load
    from bitdial_compiler import compile_model, estimate
    from bitdial_compiler.c_image.ports import output_ports
    from bitdial_driver.c_export import driver_files, model_files
    from bitdial_driver.c_prelude import unsupported
    from bitdial_spec.config import resolve_config
    from bitdial_spec.folders import write_folder
    from bitdial_spec.layers import WIDTHS
    from bitdial_spec.model.collapse import has_collapsed

    model, resolved = load(model_file), resolve_config(config or "reference")
    widths = {str(choice): model.widths(choice) for choice in parse_bits_list(bits)}
    image = compile_model(model, resolved, batch=batch)
    estimates = {name: estimate(image, chosen) for name, chosen in widths.items()}
    cycles = [{layer.name: layer.cycles for layer in each.layers} for each in estimates.values()]
    core = [
        {"name": layer.name, "operation": type(layer).__name__, "shape": model.tensors[layer.target].shape}
        for layer in model.layers
    ]
    prelude = model.boundary.prelude
    host = [step.op for step in (*(prelude.steps if prelude else ()), *model.boundary.tail)]
    rows: list[tuple[object, ...]] = [
        (
            row["name"],
            row["operation"],
            str(row["shape"]),
            *(column.get(str(row["name"])) for column in cycles),
        )
        for row in core
    ]
    rows.append(("total", "", "", *(each.cycles for each in estimates.values())))
    headings = [
        f"at {name} bits" if name.isdecimal() else "cycles" if "{" in name else name for name in widths
    ]
    lines = [
        f"On the core, with estimated cycles for a batch of {batch}:",
        *table(["layer", "operation", "height, width, channels", *headings], rows),
        "",
        f"On the host: {', '.join(['scaling to and from codes', *dict.fromkeys(host)])}",
        f"Memory: {image.size:,} bytes, of which {len(image.data):,} are uploaded once",
    ]
    choices: list[int | str] = [*reversed(WIDTHS), *model.profiles]
    if collapsed := [choice for choice in choices if has_collapsed(model, choice)]:
        lines.append(f"Collapsed, and refused without --force: bits {', '.join(map(str, collapsed))}")
    figures = {
        "collapsed": collapsed,
        "config": dataclasses.asdict(resolved),
        "batch": batch,
        "core": core,
        "host": host,
        "memory_bytes": image.size,
        "upload_bytes": len(image.data),
        "estimates": {name: dataclasses.asdict(each) for name, each in estimates.items()},
    }
    if output:
        files = write_folder(output, model_files(model, image, model_file.stem, force=force) | driver_files())
        figures["files"] = [str(path) for path in files]
        lines += [f"Wrote {path}" for path in files]
        if left := dict.fromkeys(op for port in output_ports(model) for op in port.remaining):
            lines.append(f"The C driver leaves {', '.join(left)} to your program")
        if prelude and (missing := unsupported(prelude)):
            lines.append(
                f"The C driver has no {', '.join(missing)}, so your program must make the core's inputs"
            )
    return Report(figures, lines)
