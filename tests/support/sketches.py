"""Small float graphs that are built directly, so that the quantizer's tests do not depend on the importer."""

import numpy as np
import torch

from bitdial_golden.graph import Conv, Finish, Function, Graph, Term, sources
from bitdial_golden.graph.layers import AveragePool, Gather, MaxPool
from bitdial_golden.graph.products import MatMul
from bitdial_golden.graph.rows import Divide, Exp, Norm
from bitdial_spec.layers import Selection, Window
from bitdial_spec.model.boundary import plain_boundary

GELU = Function(
    (
        Term("mul", (0, 0.5**0.5)),
        Term("erf", (1,)),
        Term("add", (2, 1.0)),
        Term("mul", (3, 0)),
        Term("mul", (4, 0.5)),
    )
)


class FloatSketch:
    """Each method adds a layer and returns its name, which is also its target's."""

    def __init__(self, seed=0, **inputs):
        self.inputs, self.shapes, self.layers = inputs, dict(inputs), []
        self.random = np.random.default_rng(seed)

    def add(self, kind, shape, /, **fields):
        name = f"{kind.__name__.lower()}{len(self.layers)}"
        self.shapes[name] = shape
        self.layers.append(kind(name=name, target=name, **fields))
        return name

    def conv(self, source, weights, bias=0.0, kernel=1, groups=1, given=None, **finish):
        """Adds a convolution that keeps the size. `weights` is an array, or a number of random output
        channels.
        """
        height, width, channels = self.shapes[source]
        if isinstance(weights, int):
            shape = weights, kernel, kernel, channels // groups
            weights = self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        weights = torch.as_tensor(weights, dtype=torch.float32)
        kernel = weights.shape[1]
        return self.add(
            Conv,
            (height, width, len(weights)),
            source=source,
            window=Window(kernel=(kernel, kernel), pads=(kernel // 2, kernel // 2)),
            groups=groups,
            weights=weights,
            bias=torch.as_tensor(bias, dtype=torch.float32).expand(len(weights)),
            finish=Finish(**finish),
            given=given,
        )

    def pool(self, source, size, kind=AveragePool, **finish):
        height, width, channels = self.shapes[source]
        shape = height // size, width // size, channels
        fields = {"window": Window(kernel=(size, size), stride=(size, size)), "finish": Finish(**finish)}
        if kind is not MaxPool:
            fields |= {"row_divisors": (size,) * shape[0], "column_divisors": (size,) * shape[1]}
        return self.add(kind, shape, source=source, **fields)

    def concat(self, *names):
        height, width, _ = self.shapes[names[0]]
        sizes = [self.shapes[name][2] for name in names]
        rows, columns = np.arange(height, dtype=np.int32), np.arange(width, dtype=np.int32)
        parts = []
        for number, name in enumerate(names):
            channels = np.full(sum(sizes), -1, np.int32)
            channels[sum(sizes[:number]) :][: sizes[number]] = range(sizes[number])
            parts.append(Selection(source=name, rows=rows, columns=columns, channels=channels))
        return self.add(Gather, (height, width, sum(sizes)), parts=tuple(parts))

    def norm(self, source, gain=1.0, offset=0.0, kind="standard", epsilon=1e-6, groups=0):
        shape = self.shapes[source]
        gain, offset = (torch.as_tensor(each).float().expand(shape[2]) for each in (gain, offset))
        return self.add(
            Norm, shape, source=source, kind=kind, groups=groups, epsilon=epsilon, gain=gain, offset=offset
        )

    def attention(self, queries, keys, values, heads, mask=None):
        batch, tokens, channels = shape = self.shapes[queries]
        square = batch * heads, tokens, tokens
        fields = {"heads": heads, "factor": (channels / heads) ** -0.5, "finish": Finish(residual=mask)}
        scores = self.add(MatMul, square, source=queries, other=keys, transposed=True, **fields)
        weights = self.add(Exp, square, source=scores)
        sums = self.add(MatMul, shape, source=weights, other=values, heads=heads, transposed=False)
        return self.add(Divide, shape, source=sums, weights=weights, heads=heads)

    def graph(self, **fields):
        """Returns the graph. Its outputs are the tensors that no layer reads."""
        read = {name for layer in self.layers for name in sources(layer)}
        outputs = {name: shape for name, shape in self.shapes.items() if name not in read}
        boundary = plain_boundary(self.inputs, outputs)
        return Graph(shapes=self.shapes, layers=tuple(self.layers), boundary=boundary, **fields)

    def samples(self, count):
        arrays = [
            self.random.normal(size=(count, *shape)).astype(np.float32) for shape in self.inputs.values()
        ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def classifier(seed=0):
    """Returns a sketch with five convolutions, of which the second and the fourth are not pinned."""
    sketch = FloatSketch(seed, x=(4, 4, 3))
    stem = sketch.conv("x", 16, kernel=3, low=0)
    x = sketch.conv(stem, 16, kernel=3, residual=stem, low=0)
    x = sketch.conv(sketch.conv(x, 16, kernel=3, groups=16, low=0, high=6), 24, low=0)
    sketch.conv(sketch.pool(x, 4), 10)
    return sketch


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def encoder(seed=0):
    """Returns two post-norm blocks with a padding mask. One channel of their stream dwarfs the others."""
    sketch = FloatSketch(seed, x=(1, 12, 32), mask=(1, 1, 12))
    x = sketch.norm("x")
    for _ in range(2):
        attended = sketch.attention(*(sketch.conv(x, 32) for _ in range(3)), heads=2, mask="mask")
        x = sketch.norm(sketch.conv(attended, 32, bias=[8] + [0] * 31, residual=x), [0.1] + [2] * 31)
        x = sketch.norm(sketch.conv(sketch.conv(x, 64, function=GELU), 32, residual=x))
    return sketch


def padded_tokens(sketch, count, masked=-1000.0):
    """Returns tokens, and a mask that hides up to half of each sample's."""
    x, mask = sketch.samples(count)
    lengths = sketch.random.integers(6, 13, (count, 1, 1, 1))
    return x, np.where(np.arange(mask.shape[3]) < lengths, 0, masked).astype(np.float32)
