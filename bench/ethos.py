"""Estimates the cycles of Arm's Ethos-U parts with 256 MACs, by Arm's compiler, Vela, and updates ethos.csv.

DATA is the folder of public models and data. Each part runs with everything in SRAM, and with an external
memory like that of the `reference` core.
"""

import configparser
import csv
import importlib.metadata
import importlib.resources
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

from bitdial_spec.config import PRESETS
from bitdial_spec.folders import write_atomically

FIGURES = Path(__file__).with_suffix(".csv")
TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "efficientnet_lite0": "EfficientNet-lite0",
    "mobilenetv3": "MobileNetV3-small",
    "resnet8": "ResNet-8",
    "kws": "Keywords",
    "vww": "Wake words",
}
"""The networks, by their names in `accuracy.NETWORKS`."""
MEMORIES = "sram", "external"
CORE = PRESETS["reference"]


class Part(NamedTuple):
    system: str
    """Arm's system for it at 500 MHz, in Arm/vela.ini."""
    port_bytes: int
    external_mode: str
    """The U55's second port cannot write, so its activations stay in SRAM, however large they are."""


PARTS = {
    "u55": Part("Ethos_U55_High_End_Embedded", 8, "Shared_Sram"),
    "u65": Part("Ethos_U65_Mid_End", 16, "Dedicated_Sram"),
    "u85": Part("Ethos_U85_SYS_DRAM_Low", 16, "Dedicated_Sram"),
}


def recorded() -> dict[str, dict[str, str]]:
    """Returns each network's row of ethos.csv. A column of cycles has a name such as `u55 sram`."""
    return {row["network"]: row for row in csv.DictReader(FIGURES.read_text().splitlines())}


def quickest(name: str) -> int:
    """Returns the fewest cycles that are recorded for a network, on any part and with either memory."""
    row = recorded()[name]
    return min(int(row[f"{part} {memory}"]) for part in PARTS for memory in MEMORIES)


def tflite_file(name: str, data: Path) -> bytes:
    """Returns MLPerf Tiny's own int8 file if there is one, or one written from the pretrained network."""
    import torch

    import tflite_writer
    from accuracy import NETWORKS, TINY
    from bitdial_golden.frontend import import_model

    source, _ = NETWORKS[name]
    if not callable(source):
        return (data / TINY / f"{name}_int8.tflite").read_bytes()
    return tflite_writer.encode(import_model(source(data), [torch.zeros(1, 3, 224, 224)]))


def settings(part: Part, memory: str) -> configparser.ConfigParser:
    """Returns Arm's configuration file, with a system and a memory mode named `Chosen` added."""
    ini = configparser.ConfigParser()
    ini.optionxform = str  # type: ignore[method-assign, assignment]
    ini.read_string(importlib.resources.read_text("ethosu", "config_files/Arm/vela.ini", encoding="utf-8"))
    system = dict(ini[f"System_Config.{part.system}"])
    mode = dict(ini[f"Memory_Mode.{'Sram_Only' if memory == 'sram' else part.external_mode}"])
    if memory == "external":
        system |= {
            "axi1_port": "Dram",
            "Dram_clock_scale": str(CORE.memory_bytes_per_cycle / part.port_bytes),
            "Dram_burst_length": "128",
            "Dram_read_latency": str(CORE.memory_latency),
            "Dram_write_latency": str(CORE.memory_latency),
        }
        mode["arena_cache_size"] = str(CORE.scratchpad_kib << 10)
    ini.read_dict({"System_Config.Chosen": system, "Memory_Mode.Chosen": mode})
    return ini


def vela_cycles(file: bytes, part: str, memory: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        network, ini = Path(folder, "network.tflite"), Path(folder, "vela.ini")
        network.write_bytes(file)
        with ini.open("w") as text:
            settings(PARTS[part], memory).write(text, space_around_delimiters=False)
        command = [
            *(sys.executable, "-m", "ethosu.vela", str(network), "--output-dir", folder),
            *("--accelerator-config", f"ethos-{part}-256", "--config", str(ini)),
            *("--system-config", "Chosen", "--memory-mode", "Chosen"),
        ]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=1800).stdout
        if "CPU operators = 0 " not in printed:
            raise click.ClickException(f"Vela left work to the CPU, and does not count that:\n{printed}")
        summary = next(Path(folder).glob("*_summary_*.csv")).read_text().splitlines()
    return round(float(next(csv.DictReader(summary))["cycles_total"]))


@click.command(help=__doc__, epilog='It needs: pip install ".[peers]"')
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("networks", nargs=-1, type=click.Choice(list(TITLES)))
def main(data: Path, networks: tuple[str, ...]) -> None:
    rows = recorded()
    for name in networks or TITLES:
        file = tflite_file(name, data)
        row = rows[name] = {"network": name, "vela": importlib.metadata.version("ethos-u-vela")}
        row |= {f"{p} {memory}": str(vela_cycles(file, p, memory)) for memory in MEMORIES for p in PARTS}
        print(row, flush=True)
        lines = [row.keys(), *(rows[each].values() for each in TITLES if each in rows)]
        write_atomically(FIGURES, "".join(",".join(line) + "\n" for line in lines).encode())


if __name__ == "__main__":
    main()
