"""Small random networks over the supported operators, the same for the same seed.

    case = random_case(seed)
    model = bitdial.quantize(case.module, case.inputs(64))     # or case.export(path), an ONNX file

A network is grown one block at a time on real data, which tells each block its input's shape and lets
BatchNorm keep the activations near unit size.
"""

import random
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """A module that computes `function(x, *parts)`, with the parts registered as its submodules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, *x):
        return self.function(*x, *self.parts)


class Layers:
    """Draws random layers and blocks for 1-D or 2-D maps."""

    def __init__(self, rng, rank):
        self.rng, self.rank = rng, rank
        self.axes = tuple(range(2, 2 + rank))

    def make(self, name, *args, **options):
        return getattr(nn, f"{name}{self.rank}d")(*args, **options)

    def each(self, *choices):
        return tuple(self.rng.choice(choices) for _ in range(self.rank))

    def width(self):
        return self.rng.choice([2, 3, 4, 7, 8, 9, 12, 16, 17, 24])

    def norm(self, channels):
        """Returns a BatchNorm. Its large epsilon stops it from amplifying a nearly constant
        channel too much.
        """
        norm = self.make("BatchNorm", channels, eps=0.1, momentum=None, affine=self.rng.random() < 0.8)
        if norm.affine:
            norm.weight.data.uniform_(0.7, 1.3).mul_(torch.randint(2, (channels,)) * 2 - 1)
            norm.bias.data.normal_(0, 0.3)
        return norm

    def activation(self):
        common = [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.Identity()]
        rare = [
            *(nn.LeakyReLU(0.1), nn.Tanh(), nn.SiLU(), nn.Hardswish(), nn.GELU(), nn.GELU("tanh"), nn.ELU()),
            *(nn.Mish(), nn.Hardtanh(-1, 2), nn.Softplus(), nn.PReLU(), nn.Hardsigmoid(), nn.Sigmoid()),
            Apply(lambda x: x * torch.sigmoid(x)),
            Apply(lambda x: x * functional.relu6(x + 3) / 6),
        ]
        return self.rng.choice(common if self.rng.random() < 0.5 else rare)

    def same(self, inputs, outputs):
        """Returns a convolution that keeps the size, followed by a BatchNorm."""
        conv = self.make("Conv", inputs, outputs, self.each(1, 2, 3), padding="same", bias=False)
        return nn.Sequential(conv, self.norm(outputs))

    # Each block takes the number of channels of its input.

    def conv(self, channels):
        groups = self.rng.choice([1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0)])
        outputs = self.width() if groups == 1 else groups * self.rng.randint(1, 3)
        conv = self.make(
            "Conv",
            channels,
            outputs,
            self.each(1, 2, 3, 3, 5),
            self.each(1, 1, 2, 3),
            self.each(0, 1, 1, 2),
            self.each(1, 1, 1, 2),
            groups,
            bias=self.rng.random() < 0.5,
            padding_mode=self.rng.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"]),
        )
        return nn.Sequential(conv, self.norm(outputs), self.activation())

    def transposed(self, channels):
        outputs = self.width()
        conv = self.make(
            "ConvTranspose", channels, outputs, self.each(2, 3, 4), 2, self.each(0, 1), self.each(0, 1)
        )
        return nn.Sequential(conv, self.norm(outputs), self.activation())

    def pool(self, channels):
        window = self.each(2, 3), self.each(1, 2, 3), self.each(0, 1)
        ceil = self.rng.random() < 0.5
        return self.rng.choice(
            [
                self.make("MaxPool", *window, ceil_mode=ceil),
                self.make("MaxPool", 2, 1, dilation=2),
                self.make("AvgPool", *window, ceil_mode=ceil, count_include_pad=self.rng.random() < 0.5),
            ]
        )

    def residual(self, channels):
        sign = self.rng.choice([1, 1, -1, 0.5])
        return Apply(
            lambda x, f, act: act(torch.add(f(x), x, alpha=sign)),
            self.same(channels, channels),
            self.activation(),
        )

    def twice(self, channels):
        return Apply(lambda x, f: f(f(x).relu()), self.make("Conv", channels, channels, 3, padding=1))

    def dense(self, channels):
        branch = nn.Sequential(self.norm(channels), self.activation(), self.same(channels, self.width()))
        return Apply(lambda x, f: torch.cat([x, f(x)], 1), branch)

    def shuffle(self, channels):
        def block(x, f):
            kept, changed = x.chunk(2, 1)
            y = torch.cat([kept, f(changed).relu()], 1)
            return y.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

        return Apply(block, self.same(channels // 2, channels - channels // 2))

    def excite(self, channels):
        gate = nn.Sequential(self.make("Conv", channels, 4, 1), nn.ReLU(), self.make("Conv", 4, channels, 1))
        return Apply(lambda x, f: x * f(x.mean(self.axes, keepdim=True)).sigmoid(), gate)

    def arithmetic(self, channels):
        scale, offset = torch.rand(2, channels, *[1] * self.rank) + 0.5
        return Apply(
            self.rng.choice([lambda x: (x - offset) / scale, lambda x: 1 - 2 * x, lambda x: x * scale])
        )

    def pad(self, channels):
        pads = [self.rng.randint(0, 2) for _ in range(2 * self.rank + 2)]
        value = self.rng.choice([0.0, 0.0, 0.5])
        return Apply(lambda x: functional.pad(x, pads, value=value))

    def cut(self, channels):
        start, step, first = (
            self.rng.randint(0, 1),
            self.rng.randint(1, 3),
            self.rng.randint(0, channels // 2),
        )
        return Apply(lambda x: x[:, first:, start::step])

    def upsample(self, channels):
        mode = self.rng.choice(["nearest", "nearest", "linear" if self.rank == 1 else "bilinear"])
        return nn.Upsample(scale_factor=self.rng.choice([2, 3]), mode=mode)

    def mix(self, channels):
        return Apply(lambda x, f: f(x.transpose(1, -1)).transpose(1, -1), nn.Linear(channels, self.width()))

    def block(self, channels):
        kinds = [self.conv] * 4 + [self.pool, self.pool, self.residual, self.residual, self.twice, self.dense]
        kinds += [self.shuffle, self.excite, self.arithmetic, self.pad, self.cut, self.upsample, self.mix]
        return self.rng.choice([*kinds, self.transposed])(channels)

    def head(self, x):
        channels, outputs = x.shape[1], self.rng.randint(3, 12)
        pooled = self.make(self.rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]), 1)
        return self.rng.choice(
            [
                nn.Identity(),
                nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(x[0].numel(), outputs)),
                nn.Sequential(pooled, nn.Flatten(), nn.Linear(channels, outputs), nn.Softmax(1)),
                Apply(
                    lambda x, f: (f(x).flatten(2).transpose(1, 2), x.mean(self.axes)),
                    self.same(channels, outputs),
                ),
            ]
        )


class TransformerLayers(Layers):
    """Also draws the blocks that only a core with the `transformers` option can run."""

    def on_tokens(self, block):
        """Runs a block on the map as a sequence, or on each of its rows as one."""
        by_rows = self.rank == 2 and self.rng.random() < 0.4

        def forward(x, f):
            last = x.permute(0, *self.axes, 1)
            tokens = last.flatten(0, 1) if by_rows else last.flatten(1, -2)
            return f(tokens).reshape(-1, *last.shape[1:]).permute(0, self.rank + 1, *range(1, self.rank + 1))

        return Apply(forward, block)

    def normalization(self, channels):
        groups = self.rng.choice([g for g in (1, 2, 3, 4, channels) if channels % g == 0])
        norm = self.rng.choice([nn.LayerNorm(channels, 0.1), nn.GroupNorm(groups, channels, 0.1)])
        norm.weight.data.uniform_(0.7, 1.3).mul_(torch.randint(2, (channels,)) * 2 - 1)
        norm.bias.data.normal_(0, 0.3)
        rms = Apply(lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 0.1))
        return self.rng.choice([rms, *[self.on_tokens(norm) if isinstance(norm, nn.LayerNorm) else norm] * 3])

    def attention(self, channels):
        heads, size = self.rng.randint(1, 3), self.rng.choice([2, 5, 8, 12])
        causal, slope = self.rng.random() < 0.3, self.rng.choice([0, 0, 0.2])

        def block(x, qkv, project):
            q, k, v = qkv(x).reshape(-1, x.shape[1], 3, heads, size).permute(2, 0, 3, 1, 4).unbind()
            distances = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
            scores = q @ k.transpose(2, 3) * 2 / size**0.5
            scores = scores - slope * distances.abs() if slope else scores
            scores = scores.masked_fill(distances > 0, -torch.inf) if causal else scores
            return x + 2 * project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

        linears = nn.Linear(channels, 3 * heads * size), nn.Linear(heads * size, channels)
        return self.on_tokens(Apply(block, *linears))

    def softmax(self, channels):
        return nn.Sequential(nn.Softmax(1), self.same(channels, self.width()))

    def product(self, channels):
        other = self.same(channels, self.rng.choice([1, channels, channels]))
        return Apply(lambda x, f: x * f(x).tanh(), other)

    def resize(self, channels):
        mode = "linear" if self.rank == 1 else "bilinear"
        return nn.Upsample(self.each(*range(3, 15)), mode=mode, align_corners=self.rng.random() < 0.5)

    def block(self, channels):
        kinds = [self.normalization, self.attention] * 2 + [self.softmax, self.product, self.resize]
        return self.rng.choice([*kinds, self.conv, self.shuffle])(channels)

    def head(self, x):
        """Returns a head that ends with a layer, so that the blocks before it run on the core."""
        outputs = self.rng.randint(3, 12)
        return self.rng.choice([self.same(x.shape[1], outputs), self.mix(x.shape[1])])


@dataclass
class Case:
    seed: int
    module: nn.Module
    shapes: list[tuple[int, ...]]
    """The shape of one sample of each input."""

    def inputs(self, batch, seed=0):
        generator = np.random.default_rng([self.seed, seed])
        return tuple(generator.uniform(-2, 2, (batch, *shape)).astype(np.float32) for shape in self.shapes)

    def expected(self, inputs):
        """Returns the module's outputs, always as a tuple."""
        with torch.no_grad():
            return tuple(y.numpy() for y in as_tuple(self.module(*map(torch.tensor, inputs))))

    def export(self, path, opset=17, dynamo=False):
        return export_onnx(self.module, self.inputs(2), path, opset, dynamo)


def random_case(seed, kind=Layers):
    rng = random.Random(seed)
    layers = kind(rng, rng.choice([1, 2, 2, 2]))
    shape = (rng.choice([1, 3, 5, 8]), *(rng.randint(5, 12) for _ in layers.axes))
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        width = layers.width()
        first, second = layers.same(shape[0], width), layers.same(shape[0], width)
        stem, shapes = rng.choice(
            [
                *[(first, [shape])] * 2,
                (
                    Apply(lambda x, f: f(x.permute(0, -1 % x.ndim, *range(1, x.ndim - 1))), first),
                    [(*shape[1:], shape[0])],
                ),
                (Apply(lambda x, y, f, g: f(x) + g(y), first, second), [shape, shape]),
            ]
        )
        x = stem(*(torch.rand(32, *each) * 4 - 2 for each in shapes))
        blocks, depth = [], rng.randint(1, 4)
        while len(blocks) < depth:
            block = layers.block(x.shape[1])
            try:
                y = block(x.clone())
            except RuntimeError, ValueError:
                continue  # It does not fit this shape.
            if 8 <= y[0].numel() <= 6000 and y.shape[1] > 1:
                blocks.append(block)
                x = y
        head = layers.head(x)
        head(x)
    body = nn.Sequential(*blocks, head)
    module = Apply(lambda *x: x[-1](x[-2](*x[:-2])), stem, body)
    return Case(seed, module.eval(), shapes)


def export_onnx(module, inputs, path, opset=17, dynamo=False):
    """Writes a module with a symbolic batch size, using the TorchScript exporter or, with `dynamo`, the new
    one.
    """
    tensors = tuple(map(torch.as_tensor, inputs))
    names = [f"input{index}" for index in range(len(tensors))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = torch.export.ShapesCollection()
            for tensor in tensors:
                shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
            options = {"dynamic_shapes": shapes.dynamic_shapes(module, tensors), "verbose": False}
        else:
            options = {"dynamic_axes": {name: {0: "batch"} for name in names}}
        torch.onnx.export(
            module, tensors, path, input_names=names, opset_version=opset, dynamo=dynamo, **options
        )
    return path


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def relative_error(found, expected):
    """Returns the largest relative L2 error of any output, after asserting that the shapes agree."""
    errors = []
    for one, other in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert one.shape == other.shape
        difference = one.astype(np.float64) - other
        errors.append(np.linalg.norm(difference) / max(np.linalg.norm(other.astype(np.float64)), 1e-30))
    return float(np.max(errors))
