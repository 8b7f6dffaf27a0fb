"""Prints the first three tables of docs/speed.md: cycles on the RTL, and those of the Ethos-U parts.

MODELS is a folder of .bitdial files, such as the cache of accuracy.py. Every run's outputs are compared with
the golden model's. The Ethos-U figures are those recorded in ethos.csv.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import click

import chart
import ethos
from bitdial_driver import CoreDevice
from bitdial_sim import Simulator
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import modelfile
from cycles import Row, measure

USUAL_WIDTHS, ALL_WIDTHS = (8, 4), tuple(reversed(WIDTHS))
SWEPT = "resnet18", "resnet8"
"""The networks that run at every bit width."""

Runs = Mapping[str, Mapping[int, Row]]
"""The results by network, and then by bit width."""


def run(device: CoreDevice, models: Path, name: str) -> dict[int, Row]:
    model = modelfile.load(models / f"{name}.bitdial")
    rows = measure(device, ethos.CORE, model, ALL_WIDTHS if name in SWEPT else USUAL_WIDTHS)
    if wrong := [row.bits for row in rows if not row.equals_golden]:
        raise click.ClickException(f"{ethos.TITLES[name]} differs from the golden model at {wrong} bits")
    return {row.bits: row for row in rows}


def leads(runs: Runs) -> dict[str, dict[int, float]]:
    """Returns the cycles of the quickest Ethos-U divided by ours, by network and then by bit width."""
    return {
        name: {bits: ethos.quickest(name) / rows[bits].cycles for bits in USUAL_WIDTHS}
        for name, rows in runs.items()
    }


def markdown(headings: Iterable[str], rows: Mapping[str, Iterable[str]]) -> str:
    """Returns a table of numbers, with a row for each network."""
    header = ["Network", *headings]
    body = [[ethos.TITLES[name], *cells] for name, cells in rows.items()]
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (header, *body))
    return f"{first}|---|{'--:|' * (len(header) - 1)}\n{''.join(others)}"


def main_table(runs: Runs) -> str:
    rows = {}
    for name, lead in leads(runs).items():
        ours = [runs[name][bits] for bits in USUAL_WIDTHS]
        rows[name] = [
            *(f"{row.cycles:,}" for row in ours),
            f"{ethos.quickest(name):,}",
            *(f"{each:.2f}x" for each in lead.values()),
            f"{ours[0].utilisation:.0%}",
            f"{max((row.estimate / row.cycles - 1 for row in runs[name].values()), key=abs):+.1%}",
        ]
    return markdown(
        ["8 bits", "4 bits", "Quickest Ethos-U", "Lead at 8", "Lead at 4", "Utilisation", "Cost model"], rows
    )


def width_table(runs: Runs) -> str:
    rows = {name: [f"{row.cycles:,}" for row in runs[name].values()] for name in SWEPT if name in runs}
    return markdown((f"{bits} bit{'s' * (bits > 1)}" for bits in ALL_WIDTHS), rows)


def ethos_table() -> str:
    columns = [(part, memory) for memory in ethos.MEMORIES for part in ethos.PARTS]
    return markdown(
        (f"{part.upper()}, {'SRAM' if memory == 'sram' else 'our memory'}" for part, memory in columns),
        {name: [f"{int(row[' '.join(c)]):,}" for c in columns] for name, row in ethos.recorded().items()},
    )


@click.command(help=__doc__)
@click.argument("models", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("networks", nargs=-1, type=click.Choice(list(ethos.TITLES)))
@click.option("--chart", "picture", type=click.Path(dir_okay=False, path_type=Path), help="Draw the leads.")
def main(models: Path, networks: tuple[str, ...], picture: Path | None) -> None:
    names = networks or tuple(ethos.TITLES)
    if missing := [f"{name}.bitdial" for name in names if not (models / f"{name}.bitdial").is_file()]:
        raise click.ClickException(f"{models} lacks {', '.join(missing)}")
    with CoreDevice(Simulator(ethos.CORE)) as device:
        runs = {name: run(device, models, name) for name in names}
    print(main_table(runs), width_table(runs), ethos_table(), sep="\n", end="")
    if picture:
        chart.draw({ethos.TITLES[name]: lead for name, lead in leads(runs).items()}, picture)


if __name__ == "__main__":
    main()
