"""Builds networks with the shapes of real ones and random weights. Cycle counts depend only on shapes."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from bitdial_sim.stimulus import Sketch
from bitdial_spec.layers import Conv
from bitdial_spec.model import QuantizedModel

SAME_EVEN = (0, 0, 1, 1)
"""The pads of a 3x3 kernel at stride 2 in TensorFlow."""


def _pinned_model(sketch: Sketch) -> QuantizedModel:
    """Returns the model with its first, last and depthwise layers pinned to 8 bits, as the quantizer does."""
    model = sketch.model()
    ends = {port.tensor for port in (*model.boundary.inputs, *model.boundary.outputs)}

    def pinned(conv: Conv) -> Conv:
        depthwise = conv.groups > 1 and conv.weights.shape[3] == 1
        return msgspec.structs.replace(conv, pinned=depthwise or bool(ends & {conv.source, conv.target}))

    layers = tuple(pinned(layer) if isinstance(layer, Conv) else layer for layer in model.layers)
    return msgspec.structs.replace(model, layers=layers)


def _classify(s: Sketch, x: str, classes: int) -> QuantizedModel:
    s.conv(s.average_pool(x, s.shape(x)[:2]), classes, wide=True)
    return _pinned_model(s)


def _depthwise(s: Sketch, x: str, stride: int = 1, kernel: int = 3, **options: bool) -> str:
    channels = s.shape(x)[2]
    return s.conv(x, channels, kernel, stride, kernel // 2, groups=channels, **options)


def _resnet_stages(s: Sketch, x: str, widths: Sequence[int], depths: Sequence[int], bottleneck: bool) -> str:
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            stride, outputs = 2 if stage and not block else 1, width * (4 if bottleneck else 1)
            y = s.conv(s.conv(x, width) if bottleneck else x, width, 3, stride, 1)
            if stride > 1 or s.shape(x)[2] != outputs:
                x = s.conv(x, outputs, 1, stride)
            x = s.conv(y, outputs, residual=x) if bottleneck else s.conv(y, outputs, 3, 1, 1, residual=x)
    return x


def _resnet(depths: Sequence[int], bottleneck: bool) -> QuantizedModel:
    s = Sketch()
    x = s.max_pool(s.conv(s.input(224, 224, 3), 64, 7, 2, 3), 3, 2, 1)
    return _classify(s, _resnet_stages(s, x, (64, 128, 256, 512), depths, bottleneck), 1000)


def resnet18() -> QuantizedModel:
    return _resnet((2, 2, 2, 2), False)


def resnet50() -> QuantizedModel:
    return _resnet((3, 4, 6, 3), True)


def mobilenetv2() -> QuantizedModel:
    s = Sketch()
    x = s.conv(_depthwise(s, s.conv(s.input(224, 224, 3), 32, 3, 2, 1)), 16)
    for outputs, blocks, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for block in range(blocks):
            y = _depthwise(s, s.conv(x, 6 * s.shape(x)[2]), 1 if block else stride)
            x = s.conv(y, outputs, residual=x if block else None)
    return _classify(s, s.conv(x, 1280), 1000)


def resnet8() -> QuantizedModel:
    s = Sketch()
    x = s.conv(s.input(32, 32, 3), 16, 3, 1, 1)
    return _classify(s, _resnet_stages(s, x, (16, 32, 64), (1, 1, 1), False), 10)


def keywords() -> QuantizedModel:
    s = Sketch()
    x = s.conv(s.input(49, 10, 1), 64, (10, 4), 2, (4, 1, 5, 1))
    for _ in range(4):
        x = s.conv(_depthwise(s, x), 64)
    return _classify(s, x, 12)


def wake_words() -> QuantizedModel:
    s = Sketch()
    x = s.conv(s.input(96, 96, 3), 8, 3, 2, SAME_EVEN)
    for outputs, stride in (
        (16, 1),
        (32, 2),
        (32, 1),
        (64, 2),
        (64, 1),
        (128, 2),
        *[(128, 1)] * 5,
        (256, 2),
        (256, 1),
    ):
        x = s.conv(_depthwise(s, x, stride), outputs)
    return _classify(s, x, 2)


def vgg() -> QuantizedModel:
    """VGG-11's convolutions at 128x128, with a smaller classifier."""
    s = Sketch()
    x = s.input(128, 128, 3)
    for width, depth in (64, 1), (128, 1), (256, 2), (512, 2), (512, 2):
        for _ in range(depth):
            x = s.conv(x, width, 3, 1, 1)
        x = s.max_pool(x, 2, 2)
    s.conv(s.conv(x, 256, 4), 100, wide=True)
    return _pinned_model(s)


def unet(bilinear: bool = False) -> QuantizedModel:
    s = Sketch()
    x, skips = s.input(128, 128, 3), []
    for width in 32, 64, 128, 256:
        x = s.max_pool(x, 2, 2) if skips else x
        x = s.conv(s.conv(x, width, 3, 1, 1), width, 3, 1, 1)
        skips.append(x)
    for skip in skips[-2::-1]:
        height, width, channels = s.shape(skip)
        if bilinear:
            x = s.interpolate(s.interpolate(x, 1, width, corners=True), 0, height, corners=True)
        x = s.concatenate([skip, x if bilinear else s.resize(x, height, width)])
        x = s.conv(s.conv(x, channels, 3, 1, 1), channels, 3, 1, 1)
    s.conv(x, 2)
    return _pinned_model(s)


def unet_bilinear() -> QuantizedModel:
    """The U-Net with bilinear upsampling and aligned corners, so that every position has its own weights."""
    return unet(bilinear=True)


def detector() -> QuantizedModel:
    """YOLOv3-tiny at 256x256, with its leaky activations in lookup tables."""
    s = Sketch()
    x = s.input(256, 256, 3)
    for width in 16, 32, 64, 128, 256:
        fine = s.conv(x, width, 3, 1, 1, lookup=True)
        x = s.max_pool(fine, 2, 2)
    x = s.max_pool(s.conv(x, 512, 3, 1, 1, lookup=True), 2, 1, SAME_EVEN)
    x = s.conv(s.conv(x, 1024, 3, 1, 1, lookup=True), 256, lookup=True)
    s.conv(s.conv(x, 512, 3, 1, 1, lookup=True), 255)
    x = s.concatenate([s.resize(s.conv(x, 128, lookup=True), 16, 16), fine])
    s.conv(s.conv(x, 256, 3, 1, 1, lookup=True), 255)
    return _pinned_model(s)


def audio() -> QuantizedModel:
    """M5, on two seconds of raw sound."""
    s = Sketch()
    x = s.conv(s.input(1, 32000, 1), 128, (1, 80), (1, 4))
    for width in 128, 256, 512:
        x = s.conv(s.max_pool(x, (1, 4), (1, 4)), width, (1, 3), 1, (0, 1, 0, 1))
    return _classify(s, x, 10)


def mlp() -> QuantizedModel:
    s = Sketch()
    s.conv(s.conv(s.conv(s.conv(s.input(1, 1, 784), 512), 512), 256), 10, wide=True)
    return _pinned_model(s)


def odd() -> QuantizedModel:
    """A CNN whose sizes and channel counts are not multiples of any dimension of the core."""
    s = Sketch()
    x = s.input(75, 91, 5)
    for width, stride in (37, 1), (59, 2), (59, 1), (115, 2), (115, 1), (203, 2):
        x = s.conv(x, width, 3, stride, 1)
    return _classify(s, x, 17)


def squeeze_excite() -> QuantizedModel:
    """The first half of an EfficientNet-B0 at 128x128."""
    s = Sketch()
    x = s.conv(s.input(128, 128, 3), 32, 3, 2, 1, lookup=True)
    for outputs, kernel, stride in (
        (16, 3, 1),
        (24, 3, 2),
        (24, 3, 1),
        (40, 5, 2),
        (40, 5, 1),
        (80, 3, 2),
        (80, 3, 1),
    ):
        channels = s.shape(x)[2]
        y = _depthwise(
            s, s.conv(x, 6 * channels, lookup=True) if outputs > 16 else x, stride, kernel, lookup=True
        )
        squeezed = s.conv(s.average_pool(y, s.shape(y)[:2]), channels // 4, lookup=True)
        y = s.gate(y, s.conv(squeezed, s.shape(y)[2], lookup=True))
        x = s.conv(y, outputs, residual=x if outputs == channels else None)
    return _classify(s, x, 100)


def squeezenet() -> QuantizedModel:
    s = Sketch()
    x = s.conv(s.input(224, 224, 3), 64, 3, 2)
    for index, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        y = s.conv(s.max_pool(x, 3, 2) if index in (0, 2, 4) else x, width)
        x = s.concatenate([s.conv(y, 4 * width), s.conv(y, 4 * width, 3, 1, 1)])
    s.average_pool(s.conv(x, 1000), s.shape(x)[:2])
    return _pinned_model(s)


def resnext() -> QuantizedModel:
    """One block of each stage of a ResNeXt-50, at 128x128."""
    s = Sketch()
    x = s.max_pool(s.conv(s.input(128, 128, 3), 64, 7, 2, 3), 3, 2, 1)
    for width, stride in (128, 1), (256, 2), (512, 2), (1024, 2):
        y = s.conv(s.conv(x, width), width, 3, stride, 1, groups=32)
        x = s.conv(y, 2 * width, residual=s.conv(x, 2 * width, 1, stride))
    return _classify(s, x, 100)


def denoiser() -> QuantizedModel:
    """A short DnCNN, which keeps 48 channels at full resolution throughout."""
    s = Sketch()
    x = s.input(60, 160, 3)
    for channels in (*[48] * 5, 3):
        x = s.conv(x, channels, 3, 1, 1)
    return _pinned_model(s)


def temporal() -> QuantizedModel:
    """A causal network of dilated 1-D convolutions."""
    s = Sketch()
    x = s.conv(s.input(1, 4000, 12), 48)
    for dilation in 1, 2, 4, 8, 16, 32:
        geometry = 48, (1, 3), 1, (0, 2 * dilation, 0, 0), (1, dilation)
        x = s.conv(s.conv(x, *geometry), *geometry, residual=x)
    s.conv(x, 4)
    return _pinned_model(s)


def _attention(s: Sketch, x: str, heads: int, mask: str | None = None) -> str:
    channels = s.shape(x)[2]
    return s.attention(s.centred(x, channels), s.conv(x, channels), s.conv(x, channels), heads, mask=mask)


def _feed_forward(s: Sketch, x: str, stream: str) -> str:
    channels = s.shape(x)[2]
    return s.conv(s.conv(x, 4 * channels, lookup=True), channels, residual=stream, int16=True)


def deit_tiny() -> QuantizedModel:
    s = Sketch()
    x = s.conv(s.input(224, 224, 3), 192, 16, 16, residual=s.constant(14, 14, 192, int16=True), int16=True)
    x = s.concatenate([s.constant(1, 1, 192, int16=True), s.reshape(x, 1, 196)], axis=1)
    for _ in range(12):
        x = s.conv(_attention(s, s.norm(x), 3), 192, residual=x, int16=True)
        x = _feed_forward(s, s.norm(x), x)
    s.conv(s.gather((s.norm(x), [0], [0], range(192))), 1000, wide=True)
    return _pinned_model(s)


def minilm() -> QuantizedModel:
    """all-MiniLM-L6-v2 on 128 tokens. Each LayerNorm is written as int8 for the array, and as int16."""
    s = Sketch()
    x, mask = s.input(1, 128, 384, int16=True), s.input(1, 1, 128)
    for _ in range(6):
        stream = s.norm(x, int16=True)
        x = s.conv(_attention(s, s.norm(x), 12, mask), 384, residual=stream, int16=True)
        x = _feed_forward(s, s.norm(x), s.norm(x, int16=True))
    s.norm(x, int16=True)
    return _pinned_model(s)


def swin_tiny() -> QuantizedModel:
    s = Sketch()
    x = s.norm(s.conv(s.input(224, 224, 3), 96, 4, 4, int16=True), int16=True)
    for heads, depth in (3, 2), (6, 2), (12, 6), (24, 2):
        if heads > 3:  # Patches are merged.
            side, _, channels = s.shape(x)
            corners = [
                (x, range(y, side, 2), range(z, side, 2), range(channels)) for y in (0, 1) for z in (0, 1)
            ]
            x = s.conv(
                s.norm(s.concatenate([s.gather(corner) for corner in corners])), 2 * channels, int16=True
            )
        side, _, channels = s.shape(x)
        for block in range(depth):
            shift = 3 * (block % 2) * (side > 7)
            pixels = np.roll(np.arange(side * side).reshape(side, side), (-shift, -shift), (0, 1))
            windows = pixels.reshape(side // 7, 7, side // 7, 7).swapaxes(1, 2).reshape(-1, 49)
            bias = s.constant(heads * len(windows) if shift else heads, 49, 49)
            y = _attention(s, s.permute(s.norm(x), windows), heads, bias)
            y = s.permute(y, np.argsort(windows, None).reshape(side, side))
            x = s.conv(y, channels, residual=x, int16=True)
            x = _feed_forward(s, s.norm(x), x)
    return _classify(s, s.norm(x), 1000)


def convnext_atto() -> QuantizedModel:
    s = Sketch()
    x = s.norm(s.conv(s.input(224, 224, 3), 40, 4, 4))
    for channels, depth in (40, 2), (80, 2), (160, 6), (320, 2):
        x = s.conv(s.norm(x), channels, 2, 2) if channels > 40 else x
        for _ in range(depth):
            y = s.conv(s.norm(_depthwise(s, x, kernel=7, int16=True)), 4 * channels, lookup=True)
            x = s.conv(y, channels, residual=x)
    s.conv(s.norm(s.average_pool(x, 7)), 1000, wide=True)
    return _pinned_model(s)


def starnet() -> QuantizedModel:
    """StarNet-S1, whose blocks multiply two maps."""
    s = Sketch()
    x = s.conv(s.input(224, 224, 3), 32, 3, 2, 1)
    for channels, depth in (24, 2), (48, 2), (96, 8), (192, 3):
        x = s.conv(x, channels, 3, 2, 1)
        for _ in range(depth):
            y = _depthwise(s, x, kernel=7)
            y = s.conv(s.product(s.conv(y, 4 * channels), s.conv(y, 4 * channels)), channels)
            x = s.conv(y, channels, 7, 1, 3, groups=channels, residual=x)
    return _classify(s, x, 1000)


SHAPES: dict[str, Callable[[], QuantizedModel]] = {
    build.__name__: build
    for build in (
        *(resnet18, resnet50, mobilenetv2, resnet8, keywords, wake_words),
        *(vgg, unet, detector, audio, mlp, odd, squeeze_excite, squeezenet, resnext, denoiser, temporal),
        *(deit_tiny, minilm, swin_tiny, convnext_atto, starnet, unet_bilinear),
    )
}
