"""Runs networks on the RTL and prints the core's cycle counts beside their floors, which are lower bounds.

Every run's outputs are compared with the golden model's. A network is a name from `shapes.py` or a
`.bitdial` file.
"""

import json
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import click
import numpy as np

from bitdial_compiler import compile_model, estimate
from bitdial_driver import CoreDevice
from bitdial_golden.reference import run_codes
from bitdial_sim import Simulator
from bitdial_sim.stimulus import random_inputs
from bitdial_spec.config import Config, resolve_config
from bitdial_spec.layers import MatMul
from bitdial_spec.model import QuantizedModel, modelfile
from shapes import SHAPES


@dataclass
class Row:
    """The results at one bit width. Cycles and bytes are for one sample."""

    bits: int
    cycles: int
    estimate: int
    floor: int
    core_floor: int
    """The floor if depthwise layers run at `columns` MACs a cycle, as they do on this core."""
    utilisation: float
    weight_bytes: int
    equals_golden: bool
    compile_seconds: float


def floors(model: QuantizedModel, config: Config, bits: int, batch: int) -> tuple[float, float]:
    """Returns two lower bounds on the cycles of one sample.

    The first assumes that the array never idles, and the second that each weight, input and output crosses
    the memory bus just once.
    """
    widths = model.widths(bits)
    weights = {conv: conv.weights.size * widths[conv.name] / 8 for conv in model.convs}
    macs = sum(size * math.prod(model.tensors[conv.target].shape[:2]) for conv, size in weights.items())
    products = (layer for layer in model.layers if isinstance(layer, MatMul))
    macs += sum(
        math.prod(model.tensors[each.other].shape) * model.tensors[each.source].shape[1] for each in products
    )
    ports = (*model.boundary.inputs, *model.boundary.outputs)
    moved = sum(weights.values()) / batch + sum(math.prod(model.tensors[port.tensor].shape) for port in ports)
    return macs / config.macs, moved / config.memory_bytes_per_cycle


def depthwise_excess(model: QuantizedModel, config: Config, bits: int) -> float:
    """Returns the cycles that `floors` misses because depthwise layers run on multipliers, not the array."""
    widths = model.widths(bits)
    return sum(
        conv.weights.size
        * math.prod(model.tensors[conv.target].shape[:2])
        * (1 / config.columns - widths[conv.name] / 8 / config.macs)
        for conv in model.convs
        if conv.groups > 1 and conv.weights.shape[3] == 1
    )


def measure(
    device: CoreDevice, config: Config, model: QuantizedModel, widths: Iterable[int], batch: int = 1
) -> list[Row]:
    """Compiles and uploads the model once, and runs random inputs at each bit width."""
    started = time.process_time()
    image = compile_model(model, config, batch=batch)
    seconds = round(time.process_time() - started, 2)
    program, codes, rows = device.load_image(image), random_inputs(model, 0, batch), []
    for bits in widths:
        found, stats = program.run(codes, model.widths(bits))
        expected = run_codes(model, codes, bits, list(found))
        computing, moving = floors(model, config, bits, batch)
        rows.append(
            Row(
                bits=bits,
                cycles=stats.cycles // batch,
                estimate=estimate(image, model.widths(bits)).cycles // batch,
                floor=round(max(computing, moving)),
                core_floor=round(max(computing + depthwise_excess(model, config, bits), moving)),
                utilisation=round(computing * batch / stats.cycles, 3),
                weight_bytes=stats.weight_bytes // batch,
                equals_golden=all(np.array_equal(found[name], expected[name]) for name in found),
                compile_seconds=seconds,
            )
        )
    return rows


@click.command(help=__doc__)
@click.argument("networks", nargs=-1)
@click.option("--config", "source", default="reference", help="A preset or a TOML file.")
@click.option("--bits", type=click.IntRange(1, 8), multiple=True, default=(8, 4, 2), help="May be repeated.")
@click.option("--batch", type=click.IntRange(1), default=1)
@click.option("--json", "as_json", is_flag=True, help="Print each row as one line of JSON.")
def main(networks: tuple[str, ...], source: str, bits: tuple[int, ...], batch: int, as_json: bool) -> None:
    config, exact = resolve_config(source), True
    if not as_json:
        print("| Network | Bits | Cycles | Floor | Over it | Depthwise | Utilisation | Cost model | Exact |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    with CoreDevice(Simulator(config)) as device:
        for network in networks or SHAPES:
            model = SHAPES[network]() if network in SHAPES else modelfile.load(network)
            for row in measure(device, config, model, bits, batch):
                exact &= row.equals_golden
                line = (
                    f"| {network} | {row.bits} | {row.cycles:,} | {row.floor:,} "
                    f"| {row.cycles / row.floor:.2f}x | {row.cycles / row.core_floor:.2f}x "
                    f"| {row.utilisation:.0%} "
                    f"| {row.estimate / row.cycles - 1:+.1%} | {'yes' if row.equals_golden else 'NO'} |"
                )
                print(json.dumps({"network": network, **asdict(row)}) if as_json else line, flush=True)
    raise SystemExit(not exact)


if __name__ == "__main__":
    main()
