"""Measures post-training accuracy with the integer golden model, for docs/accuracy.md.

    python bench/accuracy.py DATA [STUDY ...] [--cache FOLDER]

All the studies together take about 75 minutes of one core.
"""

import argparse
import functools
import hashlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import timm
import torch

import bitdial
import labelled
import networks
from bitdial_golden import reference
from bitdial_golden.frontend import Source, import_model
from bitdial_golden.graph import floating
from bitdial_golden.ptq.quantize import quantize
from bitdial_spec import host
from bitdial_spec.layers import WIDTHS, Conv
from bitdial_spec.model import Bits, QuantizedModel, modelfile

TINY = Path("models", "mlperf_tiny")
TIMM = {
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "efficientnet_lite0": "efficientnet_lite0.ra_in1k",
    "deit_tiny": "deit_tiny_patch16_224.fb_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
}
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
NETWORKS = {
    **{
        name: (lambda data, hub=hub: timm.create_model(hub, pretrained=True).eval(), labelled.imagenet)
        for name, hub in TIMM.items()
    },
    "vit_tiny": (lambda data: timm.create_model(VIT, pretrained=True).eval(), labelled.imagenet_centred),
    "resnet18": (lambda data: networks.resnet18(), labelled.imagenet),
    "resnet50": (lambda data: networks.resnet50(), labelled.imagenet),
    "mobilenetv2": (lambda data: networks.mobilenetv2(), labelled.imagenet),
    "resnet20": (networks.resnet20, labelled.normalised_cifar10),
    "resnet8": (TINY / "resnet8_float.onnx", labelled.cifar10),
    "resnet8_int8": (TINY / "resnet8_int8.onnx", labelled.cifar10),
    "kws": (TINY / "kws_float.onnx", labelled.keywords),
    "kws_int8": (TINY / "kws_int8.onnx", labelled.keywords),
    "vww": (TINY / "vww_float.onnx", labelled.wake_words),
}


def quantized(path: Path, source: Source, calibration: object, **options: object) -> QuantizedModel:
    """Returns the model that is cached at `path`, and makes it first if need be."""
    if not path.exists():
        start = time.process_time()
        modelfile.save(quantize(source, calibration, **options), path)
        print(f"{path.stem}: quantized in {time.process_time() - start:.0f} s of CPU", flush=True)
    return modelfile.load(path)


def simulate(name: str, model: QuantizedModel, x: object, widths: tuple[int, ...]) -> None:
    """Checks that the RTL equals golden on one sample."""
    with bitdial.connect("sim", config="reference") as device:
        net = device.load(bitdial.Model.of(model), force=True)
        for bits in widths:
            if not np.array_equal(net.run(x, bits), reference.run(model, x, bits)):
                raise SystemExit(f"{name} differs from golden on the RTL at {bits} bits")
            print(f"{name:16}{bits} bits: the RTL equals golden, in {net.stats.cycles:,} cycles", flush=True)


class Subject:
    """A network under study, with its data and the classes that the source model predicts."""

    def __init__(self, name: str, data: Path, cache: Path) -> None:
        source, load = NETWORKS[name]
        self.name, self._cache, self.task = name, cache, load(data)
        self.source = source(data) if callable(source) else data / source
        if name.endswith("int8"):
            self.task = self._as_codes(self.task)
        path = cache / f"{name}.npy"
        if not path.exists():
            np.save(path, self._source_scores().argmax(1))
        self.expected = np.load(path)

    def model(self, variant: str = "", **options: object) -> QuantizedModel:
        """Returns the network quantized with these options. `variant` names it in the cache."""
        calibration = None if self.name.endswith("int8") else self.task.calibration
        return quantized(self._cache / f"{self.name}{variant}.bitdial", self.source, calibration, **options)

    def classes(self, model: QuantizedModel, bits: Bits) -> np.ndarray:
        """Returns the class that the golden model gives each sample."""
        digest = hashlib.sha256(modelfile.encode(model) + repr(bits).encode()).hexdigest()[:16]
        path = self._cache / f"{self.name}_{digest}.npy"
        if not path.exists():
            np.save(path, reference.run(model, self.task.inputs, bits).argmax(1))
        return np.load(path)

    def report(self, what: str, model: QuantizedModel, bits: Bits) -> None:
        found = self.classes(model, bits)
        line = f"{self.name:20}{what:34}{len(found):6} samples"
        if self.task.labels is not None:
            source, ours = (100 * np.mean(classes == self.task.labels) for classes in (self.expected, found))
            line += f"  source {source:5.2f}  top-1 {ours:5.2f}  lost {source - ours:5.2f}"
        print(f"{line}  agreement {100 * np.mean(found == self.expected):5.1f}", flush=True)

    def score_and_simulate(self, model: QuantizedModel, widths: tuple[int, ...], what: str = "") -> None:
        """Reports each bit width, and checks that the RTL equals golden on the first sample."""
        for bits in widths:
            self.report(f"{bits} bits{what}", model, bits)
        simulate(self.name, model, self.task.inputs[:1], widths)

    def _source_scores(self) -> np.ndarray:
        if isinstance(self.source, torch.nn.Module):
            with torch.no_grad():
                return torch.cat(
                    [self.source(x) for x in torch.from_numpy(self.task.inputs).split(4)]
                ).numpy()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        if self.name.endswith("int8"):  # onnxruntime's fused int8 kernels can saturate on AVX2.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(self.source, options)
        name = session.get_inputs()[0].name
        return np.concatenate([session.run(None, {name: x[None]})[0] for x in self.task.inputs])

    def _as_codes(self, task: labelled.Task) -> labelled.Task:
        """Returns the task with int8 inputs if the file expects them, using the file's own quantization."""
        model = self.model()
        (port,) = model.boundary.inputs
        if port.dtype != "int8":
            return task
        codes = np.rint((task.inputs - port.offset[0]) / port.gain[0]).clip(-128, 127).astype(np.int8)
        return labelled.Task(task.calibration, codes, task.labels)


def defaults(subject: Subject) -> None:
    subject.score_and_simulate(subject.model(), (8, 4))


def imported(subject: Subject) -> None:
    subject.report("its own codes, 8 bits", subject.model(), 8)


def three_bits(subject: Subject) -> None:
    subject.report("3 bits, prepared for 8, 4 and 3", subject.model("_843", bits=(8, 4, 3)), 3)


def four_widths(subject: Subject) -> None:
    widths = (8, 4, 3, 2)
    subject.score_and_simulate(subject.model("_8432", bits=widths), widths, ", prepared for 8, 4, 3, 2")


def plain_shift(subject: Subject) -> None:
    """Scores an ordinary int8 model read as `(q >> 4) << 4`, and then the same codes with our tables."""
    model = subject.model("_plain", bits=8, weight_range="minmax", symmetric=True, equalize=False)
    subject.report("4 bits, plain shift", _shifted(model), 4)
    subject.report("4 bits, corrected tables alone", model, 4)


def _shifted(model: QuantizedModel) -> QuantizedModel:
    """Returns a model that behaves as if truncation only cleared the low bits of each weight.

    Every bit width gets the 8-bit tables. The weight zero point then moves each level from the middle of its
    range to the bottom, and the bias is adjusted for the input's zero point.
    """

    def shift(conv: Conv) -> Conv:
        multiplier, shift, bias, zero = (
            np.tile(table[-1], (8, 1)) for table in msgspec.structs.astuple(conv.tables)
        )
        for row, width in enumerate(WIDTHS):
            low_bits = (1 << (8 - width)) - 1
            zero[row] += low_bits
            dropped = (conv.weights & np.int8(low_bits)).sum((1, 2, 3))
            bias[row] += 2 * dropped * model.tensors[conv.source].zero_point
        tables = type(conv.tables)(multiplier=multiplier, shift=shift, bias=bias, weight_zero=zero)
        return msgspec.structs.replace(conv, tables=tables)

    layers = tuple(shift(layer) if isinstance(layer, Conv) else layer for layer in model.layers)
    return msgspec.structs.replace(model, layers=layers)


def mixed_widths(subject: Subject) -> None:
    model = bitdial.Model.of(subject.model("_843", bits=(8, 4, 3)))
    budget = model.estimate_cycles(3)
    widths = model.with_profile("mixed", budget).profiles["mixed"]
    print(f"{subject.name}: widths {list(widths.values())}")
    print(f"{subject.name}: estimated cycles {model.estimate_cycles(widths):,} mixed, {budget:,} at 3 bits")
    subject.report("mixed, in the cycles of 3 bits", model, widths)


def compare_options(subject: Subject) -> None:
    """Changes one option at a time, and measures the logits' error on samples that no other study uses."""
    graph, x = import_model(subject.source), subject.task.tuning
    logits = graph.boundary.outputs[0].tensor
    expected = dict(floating.trace(graph, floating.input_tensors(graph, x)))[logits].numpy()
    for change in (
        {},
        {"per_channel": False},
        {"symmetric": True},
        {"weight_range": "minmax"},
        {"activation_range": "mse"},
        {"symmetric_activations": True},
        {"equalize": False},
        {"pin_ends": True},
    ):
        model = quantize(graph, subject.task.calibration, **change)
        codes, errors = host.encode_inputs(model, x), []
        for bits in (8, 4):
            found = reference.run_codes(model, codes, bits, [logits])[logits] * model.tensors[logits].scale
            errors.append(f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.2%} at {bits} bits")
        print(f"{subject.name:16}{change or 'defaults'!s:34}logit error {', '.join(errors)}", flush=True)


def file_size(subject: Subject) -> None:
    model = subject.model()
    copies = sum(conv.weights.size * model.widths(n)[conv.name] // 8 for conv in model.convs for n in WIDTHS)
    print(
        f"{subject.name}: the file has {len(modelfile.encode(model)):,} bytes; packed weights alone take "
        f"{copies:,} for a copy at each of the 8 bit widths"
    )


def score_embeddings(cache: Path) -> tuple[QuantizedModel, tuple[np.ndarray, ...]]:
    """Compares MiniLM's embeddings with the source's. Returns the model and the passages that were used."""
    module, (calibration, unseen) = networks.minilm(), labelled.passages()
    model = quantized(cache / "minilm.bitdial", module, calibration)
    with torch.no_grad():
        batches = zip(*(torch.from_numpy(x).split(4) for x in unseen), strict=True)
        expected = torch.cat([module(*batch) for batch in batches]).numpy()
    for bits in 8, 4:
        cosines = np.vecdot(reference.run(model, unseen, bits), expected)
        print(
            f"{'minilm':16}{bits} bits {len(cosines):6} passages, {1 - unseen[1].mean():.0%} padding  "
            f"cosine {cosines.mean():.4f}  lowest {cosines.min():.4f}",
            flush=True,
        )
    return model, unseen


def sentences(cache: Path) -> None:
    model, unseen = score_embeddings(cache)
    simulate("minilm", model, tuple(x[:1] for x in unseen), (8, 4))


STUDIES: dict[str, tuple[str, list[Callable[[Subject], None]]]] = {
    "resnet18": ("resnet18", [defaults, file_size]),
    "resnet50": ("resnet50", [defaults]),
    "mobilenetv2": ("mobilenetv2", [defaults]),
    "mobilenetv3": ("mobilenetv3", [defaults]),
    "efficientnet": ("efficientnet_b0", [defaults]),
    "efficientnet-lite": ("efficientnet_lite0", [defaults]),
    "deit": ("deit_tiny", [defaults]),
    "vit": ("vit_tiny", [defaults]),
    "convnext": ("convnext_atto", [defaults]),
    "resnet8": ("resnet8", [defaults]),
    "keywords": ("kws", [defaults]),
    "wake-words": ("vww", [defaults]),
    "resnet8-int8": ("resnet8_int8", [imported]),
    "keywords-int8": ("kws_int8", [imported]),
    "four-widths": ("resnet18", [four_widths]),
    "plain-shift": ("resnet8", [plain_shift]),
    "options": ("resnet8", [compare_options]),
    "mixed": ("resnet8", [three_bits, mixed_widths]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of public models and data")
    known = [*STUDIES, "minilm"]
    parser.add_argument(
        "studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(known)}; all by default"
    )
    parser.add_argument(
        "--cache", type=Path, help="a folder that keeps quantized models and predictions between runs"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(known):
        parser.error(f"unknown study {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        subject = functools.lru_cache(1)(lambda name: Subject(name, arguments.data, cache))
        for study in arguments.studies or known:
            if study == "minilm":
                sentences(cache)
                continue
            name, measurements = STUDIES[study]
            for measure in measurements:
                measure(subject(name))


if __name__ == "__main__":
    main()
