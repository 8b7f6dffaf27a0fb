"""Times networks from timm and torchvision, and prints the table of other networks in docs/speed.md.

Cycles do not depend on the weights, so those are random, nothing is downloaded, and the results are of no
use. First and last layers are taken to follow the bit width.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import torch
from torch import nn

from bitdial_compiler import compile_model, estimate
from bitdial_driver import CoreDevice
from bitdial_golden.data import calibration_batches, import_graph
from bitdial_golden.ptq.assembly import assemble
from bitdial_golden.ptq.calibration import calibrate
from bitdial_golden.ptq.layerwise import nearest_weights
from bitdial_golden.ptq.options import Options
from bitdial_sim import Simulator
from bitdial_spec.config import Config, resolve_config
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.model import QuantizedModel, modelfile
from cycles import floors, measure

WIDTHS = 8, 4


class Network(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...] = (3, 224, 224)


def _timm(name: str) -> nn.Module:
    import timm.utils

    module = timm.utils.reparameterize_model(timm.create_model(name).eval())
    assert isinstance(module, nn.Module)
    return module


def _torchvision(name: str, **options: None) -> nn.Module:
    import torchvision

    module = torchvision.models.get_model(name, **options)
    assert isinstance(module, nn.Module)
    return module


class CoarseLRASPP(nn.Module):
    """torchvision's segmenter without its last resize, so it scores each block of 8x8 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None).children()

    def forward(self, x: torch.Tensor) -> object:
        return self.head(self.backbone(x))


def fsrcnn(scale: int = 3) -> nn.Module:
    """Returns the super-resolution network of Dong, Loy and Tang, with d = 56, s = 12 and m = 4."""
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in (1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1):
        layers += [nn.Conv2d(inputs, outputs, kernel, padding="same"), nn.PReLU(outputs)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 1, 9, scale, 4, scale - 1))


NETWORKS = {
    "ghostnet": Network("GhostNet", lambda: _timm("ghostnet_100")),
    "regnety": Network("RegNetY-400MF", lambda: _timm("regnety_004")),
    "lraspp": Network("LR-ASPP, MobileNetV3", CoarseLRASPP),
    "shufflenet": Network("ShuffleNetV2", lambda: _torchvision("shufflenet_v2_x1_0")),
    "mnasnet": Network("MNASNet", lambda: _torchvision("mnasnet1_0")),
    "mobilenetv4": Network("MobileNetV4-small", lambda: _timm("mobilenetv4_conv_small")),
    "mobileone": Network("MobileOne-S0", lambda: _timm("mobileone_s0")),
    "fbnet": Network("FBNet-C", lambda: _timm("fbnetc_100")),
    "lcnet": Network("PP-LCNet", lambda: _timm("lcnet_100")),
    "mobilenetv3_large": Network("MobileNetV3-large", lambda: _torchvision("mobilenet_v3_large")),
    "densenet": Network("DenseNet-121", lambda: _torchvision("densenet121")),
    "squeezenet": Network("SqueezeNet 1.1", lambda: _torchvision("squeezenet1_1")),
    "fsrcnn": Network("FSRCNN, 128x128, 3x", fsrcnn, (1, 128, 128)),
}


@torch.no_grad()
def quick_model(network: Network) -> QuantizedModel:
    """Quantizes with two random samples and the nearest codes, and measures nothing."""
    torch.manual_seed(0)
    module, samples = network.build(), torch.randn(2, *network.shape)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):  # Untrained statistics would let the activations fade away.
            layer.reset_parameters()
            layer.momentum = None
    module.train()(samples)
    reader = BatchReader(samples, what="random samples")
    graph = import_graph(module.eval(), reader)
    extents = calibrate(graph, calibration_batches(graph, reader), histograms=False).extents
    weights = nearest_weights(graph, Options())
    for conv in graph.convs:
        if not conv.depthwise:
            weights[conv.name] = dataclasses.replace(weights[conv.name], allowed=WIDTHS)
    ranges = {site: extent.range("minmax", False) for site, extent in extents.items()}
    return assemble(graph, weights, ranges, prepared=WIDTHS)


def count_cycles(model: QuantizedModel, config: Config, device: CoreDevice | None) -> list[int]:
    """Returns the cycles at each of `WIDTHS`, from the RTL if there is a device, or from the cost model."""
    if device is None:
        image = compile_model(model, config)
        return [estimate(image, model.widths(bits)).cycles for bits in WIDTHS]
    rows = measure(device, config, model, WIDTHS)
    if not all(row.equals_golden for row in rows):
        raise click.ClickException("the RTL's outputs differ from the golden model's")
    return [row.cycles for row in rows]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--config", "source", default="reference", help="A preset or a TOML file.")
@click.option("--estimate", "estimated", is_flag=True, help="Use the cost model, and not the RTL.")
@click.option(
    "--cache", type=click.Path(file_okay=False, path_type=Path), help="A folder that keeps the models."
)
def main(names: tuple[str, ...], source: str, estimated: bool, cache: Path | None) -> None:
    config, kind = resolve_config(source), "Estimated cycles" if estimated else "Cycles"
    print(f"| Network | Million MACs | {kind} at 8 bits | Utilisation | At 4 bits | Gain |")
    print("|---|--:|--:|--:|--:|--:|")
    core = contextlib.nullcontext() if estimated else CoreDevice(Simulator(config))
    with tempfile.TemporaryDirectory() as scratch, core as device:
        folder = cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names or NETWORKS:
            if not (path := folder / f"{name}.bitdial").exists():
                modelfile.save(quick_model(NETWORKS[name]), path)
            model = modelfile.load(path)
            (wide, narrow), (ideal, _) = count_cycles(model, config, device), floors(model, config, 8, 1)
            print(
                f"| {NETWORKS[name].title} | {ideal * config.macs / 1e6:,.0f} | {wide:,} "
                f"| {ideal / wide:.0%} | {narrow:,} | {wide / narrow:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
