"""Prints the cycles of further accelerators with 256 MACs, at 8 bits. None is measured here.

An `estimated` figure comes from running the peer's own tool. A `derived` figure is a published result that is
converted to cycles here, in some cases with an assumed clock, and is therefore rounded.
"""

import functools
import math
from pathlib import Path
from typing import Literal, NamedTuple

import click
import numpy as np

from bitdial_spec.model import QuantizedModel, modelfile
from ethos import TITLES

SIDE = 16
"""The rows, and also the columns, of the array that SCALE-Sim schedules."""


class Peer(NamedTuple):
    name: str
    cycles: int
    kind: Literal["estimated", "derived"]


def _derived(name: str, cycles: float, digits: int = 2) -> Peer:
    """Returns a derived figure, rounded to `digits` significant digits."""
    return Peer(name, int(float(f"{cycles:.{digits}g}")), "derived")


def _mlperf_tiny(per_second: float) -> list[Peer]:
    """Converts a median throughput from mlcommons/tiny_results_v1.4, closed/Renesas. The NPU has 500 MHz."""
    return [_derived("Ethos-U55, in MLPerf Tiny", 500e6 / per_second, digits=3)]


DERIVED = {
    # apache/tvm, vta/examples/resnet18/pynq/README.md gives seconds on a Pynq board. The clock is assumed.
    "resnet18": [_derived("VTA", 0.41906 * 100e6)],
    "resnet50": [
        # The NVDLA Primer gives frames a second with 256 MACs. The clock is assumed.
        _derived("NVDLA", 1e9 / 46),
        # Pull request 69 of ucb-bar/gemmini gives the cycles of four images at 40% utilisation. They are
        # scaled to the 51% that pull request 90 reports.
        _derived("Gemmini", 153_709_356 / 4 * 40 / 51),
    ],
    "resnet8": _mlperf_tiny(2941.795),
    "kws": _mlperf_tiny(9174.312),
    "vww": _mlperf_tiny(2762.287),
}


def ideal_array(model: QuantizedModel) -> Peer:
    cycles = sum(
        systolic_cycles(math.prod(model.tensors[c.target].shape[:2]), c.weights[0].size, len(c.weights))
        for c in model.convs
    )
    return Peer(f"Ideal {SIDE}x{SIDE} array, by SCALE-Sim", cycles, "estimated")


@functools.cache
def systolic_cycles(pixels: int, products: int, outputs: int) -> int:
    """Returns the length of SCALE-Sim's schedule for one matrix product, without any memory stalls."""
    from scalesim.compute.systolic_compute_ws import systolic_compute_ws
    from scalesim.scale_config import scale_config

    config, array = scale_config(), systolic_compute_ws()
    config.set_arr_dims(SIDE, SIDE)
    config.valid_conf_flag = True
    array.set_params(
        config_obj=config,
        ifmap_op_mat=np.zeros((pixels, products)),
        filter_op_mat=np.zeros((products, outputs)),
        ofmap_op_mat=np.zeros((pixels, outputs)),
    )
    array.create_ofmap_demand_mat()
    return len(array.ofmap_demand_matrix)


@click.command(help=__doc__, epilog='MODELS is as for table.py. It needs: pip install ".[peers]"')
@click.argument("models", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(models: Path) -> None:
    print("| Network | On | Cycles | Figure |\n|---|---|--:|---|")
    for name, derived in DERIVED.items():
        dense = name.startswith("resnet")
        estimated = [ideal_array(modelfile.load(models / f"{name}.bitdial"))] if dense else []
        for peer in *estimated, *derived:
            print(f"| {TITLES[name]} | {peer.name} | {peer.cycles:,} | {peer.kind} |", flush=True)


if __name__ == "__main__":
    main()
