"""Compares MLPerf Tiny's four TFLite files, imported without calibration data, with LiteRT's interpreter.

Accuracy is the golden model's. The first samples also run on the RTL, which must give the same codes.
"""

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import bitdial
import labelled

RTL_SAMPLES = 2


def samples(name: str, data: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a network's real inputs, and their labels if there are any."""
    if name == "ad":
        return np.random.default_rng(0).normal(-30, 10, (256, 640)), None
    if name == "kws":
        file = np.load(data / "speech_commands" / "kws_1000.npz")
        return (file["x_int8"] - float(file["zero_point"])) * file["scale"], file["labels"]
    task = labelled.cifar10(data) if name == "resnet8" else labelled.wake_words(data)
    return task.inputs, task.labels


def run_litert(path: Path, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes of the inputs, and of the interpreter's outputs."""
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    codes = (
        (np.rint(x / scale) + zero_point).clip(-128, 127).astype(np.int8).reshape(-1, *source["shape"][1:])
    )
    rows = []
    for sample in codes:
        interpreter.set_tensor(source["index"], sample[None])
        interpreter.invoke()
        rows.append(interpreter.get_tensor(result["index"]))
    return codes, np.concatenate(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public models and data")
    parser.add_argument("--config", default="reference", help="the core to simulate")
    arguments = parser.parse_args()
    with bitdial.connect("sim", arguments.config) as device:
        for name in "resnet8", "kws", "vww", "ad":
            path = arguments.data / "models" / "mlperf_tiny" / f"{name}_int8.tflite"
            x, labels = samples(name, arguments.data)
            codes, expected = run_litert(path, x)
            model = bitdial.quantize(path)
            found = model.golden(codes)
            exact = np.array_equal(device.load(model).run(codes[:RTL_SAMPLES]), found[:RTL_SAMPLES])
            figures = [
                f"{len(x):,} samples",
                f"{np.abs(found.astype(int) - expected).mean():.2f} codes apart",
            ]
            if name != "ad":
                figures.append(f"agreement {np.mean(found.argmax(1) == expected.argmax(1)):.2%}")
            if labels is not None:
                ours, theirs = (np.mean(y.argmax(1) == labels) for y in (found, expected))
                figures.append(f"top-1 {ours:.2%}, LiteRT {theirs:.2%}")
            print(
                f"{name}: {', '.join(figures)}; the RTL {'equals' if exact else 'DIFFERS FROM'} golden",
                flush=True,
            )


if __name__ == "__main__":
    main()
