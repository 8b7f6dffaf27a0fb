"""Reads calibration and evaluation sets from the public data folder. The two never share a sample."""

import csv
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer

from networks import IMAGENET_MEAN, IMAGENET_STD, MINILM

Samples = NDArray[np.float32]


@dataclass(frozen=True)
class Task:
    calibration: Samples
    inputs: Samples
    labels: NDArray[np.integer] | None
    tuning: Samples | None = None
    """Further samples from the calibration data's source, for comparing options."""


def normalised(images: NDArray[np.uint8]) -> Samples:
    """Converts (N, H, W, 3) pixels to (N, 3, H, W) floats, normalised by ImageNet's mean and deviation."""
    scaled = (images / np.float32(255) - np.float32(IMAGENET_MEAN)) / np.float32(IMAGENET_STD)
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2))


def imagenet(data: Path) -> Task:
    def centres(paths: list[Path]) -> Samples:
        crops = []
        for path in paths:
            pixels = np.asarray(Image.open(path).convert("RGB"))
            top, left = ((size - 224) // 2 for size in pixels.shape[:2])
            crops.append(pixels[top : top + 224, left : left + 224])
        return normalised(np.stack(crops))

    folder = data / "imagenet"
    rows = list(csv.DictReader((folder / "val" / "labels.csv").read_text().splitlines()))
    return Task(
        centres(sorted((folder / "calibration").iterdir())),
        centres([folder / "val" / row["file"] for row in rows]),
        np.array([int(row["label"]) for row in rows]),
    )


def imagenet_centred(data: Path) -> Task:
    """Returns the photos with pixels from -1 to 1, as ViT takes them."""
    task, (mean, deviation) = imagenet(data), np.float32([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return Task(*(2 * (x * deviation + mean) - 1 for x in (task.calibration, task.inputs)), task.labels)


def passages(length: int = 128) -> list[tuple[NDArray[np.int64], ...]]:
    """Returns 256 paragraphs of Python's own help and 128 others, as padded token ids and their masks."""
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    texts = np.random.default_rng(0).permutation(sorted(each for each in paragraphs if each.count(" ") >= 8))
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encoded = tokenizer.encode_batch(texts[: 256 + 128].tolist())
    rows = np.array([(each.ids, each.attention_mask) for each in encoded])
    return [(part[:, 0], part[:, 1]) for part in np.split(rows, [256])]


def cifar10(data: Path) -> Task:
    """Returns raw pixels, as (N, H, W, 3). Calibration is the first 256 training images."""
    train, test = (np.load(data / "cifar10" / name) for name in ("train_20k.npz", "test.npz"))
    images = train["images"][:1256].astype(np.float32)
    return Task(images[:256], test["images"].astype(np.float32), test["labels"], tuning=images[256:])


def normalised_cifar10(data: Path) -> Task:
    task = cifar10(data)
    return Task(normalised(task.calibration), normalised(task.inputs), task.labels)


def wake_words(data: Path) -> Task:
    """Returns the ImageNet photos shrunk to 96x96, because the folder has no labelled wake-word data."""

    def photos(folder: Path) -> Samples:
        paths = sorted(path for path in folder.iterdir() if path.suffix != ".csv")
        return np.float32([Image.open(path).convert("RGB").resize((96, 96)) for path in paths]) / 255

    return Task(photos(data / "imagenet" / "calibration"), photos(data / "imagenet" / "val"), None)


def keywords(data: Path) -> Task:
    """Calibration is every fifth sample, and evaluation the other 800."""
    file = np.load(data / "speech_commands" / "kws_1000.npz")
    x = ((file["x_int8"] - float(file["zero_point"])) * file["scale"]).astype(np.float32)
    evaluated = np.arange(len(x)) % 5 > 0
    return Task(x[~evaluated], x[evaluated], file["labels"][evaluated])
