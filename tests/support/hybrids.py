"""Networks that mix convolutions with attention or resizing, and that no installed library provides."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activated=True):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU() if activated else nn.Identity())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class CrossStage(nn.Module):
    """Sends half of its channels through a block. With `keep`, that half is also passed on as it is."""

    def __init__(self, inputs, outputs, half, block, keep=True):
        super().__init__()
        self.split, self.block, self.keep = unit(inputs, 2 * half), block, keep
        self.merge = unit((2 + keep) * half, outputs)

    def forward(self, x):
        first, second = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([first, *[second] * self.keep, self.block(second)], 1))


def stage(inputs, outputs, half):
    return CrossStage(inputs, outputs, half, Residual(unit(half, half // 2, 3), unit(half // 2, half, 3)))


class Pyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.reduce, self.merge = unit(channels, channels // 2), unit(2 * channels, channels)

    def forward(self, x):
        maps = [self.reduce(x)]
        for _ in range(3):
            maps.append(functional.max_pool2d(maps[-1], 5, 1, 2))
        return self.merge(torch.cat(maps, 1))


class MapAttention(nn.Module):
    """Attention on a channels-first map. Each head's queries, keys and values lie side by side."""

    def __init__(self, channels, heads):
        super().__init__()
        self.heads, self.key_size = heads, channels // heads // 2
        self.qkv = unit(channels, 2 * channels, activated=False)
        self.position = unit(channels, channels, 3, groups=channels, activated=False)
        self.project = unit(channels, channels, activated=False)

    def forward(self, x):
        size = self.key_size
        by_head = self.qkv(x).view(x.shape[0], self.heads, 4 * size, -1)
        queries, keys, values = by_head.split([size, size, 2 * size], 2)
        weights = (queries.transpose(2, 3) @ keys * size**-0.5).softmax(-1)
        mixed = values @ weights.transpose(2, 3)
        return self.project(mixed.view(x.shape) + self.position(values.reshape(x.shape)))


class Detector(nn.Module):
    """A detector in the style of YOLO11n: cross-stage blocks, one attention block, a neck and three heads.

    It returns (batch, 4 + classes, anchors): each box's corners in pixels, and then its scores.
    """

    BINS = 16

    def __init__(self, width=16, classes=80):
        super().__init__()
        a, b, c, d, e = (width << power for power in range(5))
        self.fine = nn.Sequential(
            unit(3, a, 3, 2), unit(a, b, 3, 2), stage(b, c, a), unit(c, c, 3, 2), stage(c, d, b)
        )
        self.middle = nn.Sequential(unit(d, d, 3, 2), stage(d, d, c))
        attention = nn.Sequential(
            Residual(MapAttention(d, 2)), Residual(unit(d, e), unit(e, d, activated=False))
        )
        self.coarse = nn.Sequential(
            unit(d, e, 3, 2), stage(e, e, d), Pyramid(e), CrossStage(e, e, d, attention, keep=False)
        )
        self.neck = nn.ModuleList(
            [stage(e + d, d, c), stage(2 * d, c, b), stage(c + d, d, c), stage(d + e, e, d)]
        )
        self.down = nn.ModuleList([unit(c, c, 3, 2), unit(d, d, 3, 2)])
        self.boxes = nn.ModuleList(
            nn.Sequential(unit(n, c, 3), unit(c, c, 3), nn.Conv2d(c, 4 * self.BINS, 1)) for n in (c, d, e)
        )
        self.scores = nn.ModuleList(
            nn.Sequential(unit(n, n, 3, groups=n), unit(n, c), nn.Conv2d(c, classes, 1)) for n in (c, d, e)
        )
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(self.BINS)).view(1, -1, 1, 1)

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.neck[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.neck[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        return torch.cat([self.detect(level, y) for level, y in enumerate((fine, middle, coarse))], 2)

    def detect(self, level, x):
        rows, columns = torch.meshgrid(*(torch.arange(size) + 0.5 for size in x.shape[2:]), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1)
        bins = self.boxes[level](x).flatten(2).unflatten(1, (4, self.BINS)).transpose(1, 2)
        before, after = self.expectation(bins.softmax(1)).flatten(1, 2).chunk(2, 1)
        corners = torch.cat([centres - before, centres + after], 1) * (8 << level)
        return torch.cat([corners, self.scores[level](x).flatten(2).sigmoid()], 1)


class UNet(nn.Module):
    """A U-Net that upsamples bilinearly with aligned corners."""

    def __init__(self, widths=(8, 16, 32), classes=2):
        super().__init__()
        self.down = nn.ModuleList(unit(a, b, 3) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(unit(a + b, a, 3) for a, b in pairwise(widths))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in reversed(self.up):
            skip = skips.pop()
            x = functional.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=True)
            x = block(torch.cat([skip, x], 1))
        return self.head(x)


def settled(module, x):
    """Returns a module in evaluation mode, with BatchNorm statistics from `x`.

    With random weights and gains of 1, each layer would amplify earlier errors, as no trained one does.
    """
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum, part.eps = None, 0.01
            part.weight.data.fill_(0.5)
            part.bias.data.uniform_(0, 1)
    with torch.no_grad():
        module.train()(x)
    return module.eval()
