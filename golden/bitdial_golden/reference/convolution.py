"""A convolution's exact sums, at one bit width."""

import functools

import numpy as np
import torch

from bitdial_spec.layers import Conv

FLOAT32_INTEGERS = 1 << 24
"""float32 holds every integer up to this."""

PATCH_ELEMENTS = 1 << 21
"""The most elements that im2col copies at once, unless a single row of outputs needs more."""


class TruncatedConv:
    """A convolution's weights and tables at one bit width n.

    With `t = q >> (8 - n)`, the sum is `2^(9-n) * Σ t x + (2^(8-n) - weight_zero) * Σ x + bias`. Both Σ are
    float32 matrix products, split into pieces so short that no partial sum, in any order, exceeds 2^24. They
    are therefore exact, even in a BLAS that rounds its operands to bfloat16, which holds every int8.
    PyTorch's convolutions make no such promise, since they may use Winograd's transform.
    """

    def __init__(self, conv: Conv, width: int) -> None:
        tables = conv.tables
        self.multiplier, self.shift = tables.multiplier[width - 1], tables.shift[width - 1]
        self._bias, weight_zero = (
            torch.from_numpy(table[width - 1].astype(np.float64))
            for table in (tables.bias, tables.weight_zero)
        )
        self._step = 1 << (9 - width)
        self._offset = (self._step // 2 - weight_zero).view(conv.groups, -1)
        truncated = (conv.weights >> (8 - width)).reshape(conv.groups, len(conv.weights) // conv.groups, -1)
        self._depthwise = conv.groups > 1 and conv.weights.shape[3] == 1
        self.dtype = torch.int32 if self._depthwise else torch.float32
        if self._depthwise:
            levels = torch.from_numpy(truncated).double() * self._step + self._offset[..., None]
            if levels.abs().sum(2).max() * 128 >= (1 << 31):
                self.dtype = torch.int64
            self._weights = levels.permute(2, 0, 1).to(self.dtype).contiguous()
            return
        groups, channels, taps = truncated.shape
        # The extra channel, whose weights are all 1, computes Σ x in the same matrix product.
        self._weights = torch.ones(groups, channels + 1, taps, dtype=torch.float32)
        self._weights[:, :channels] = torch.from_numpy(truncated)
        largest = int(np.abs(truncated).view(np.uint8).sum(2, dtype=np.int64).max())
        self._taps_per_product = (
            taps if max(largest, taps) * 128 <= FLOAT32_INTEGERS else FLOAT32_INTEGERS // (128 * 128)
        )

    def sums(self, patches: torch.Tensor) -> torch.Tensor:
        """Returns the sums, as (N, H, W, C) in float64, for the patches that `windows` returns."""
        if self._depthwise:
            return self._tap_by_tap(patches).double().add_(self._bias)
        rows = max(1, PATCH_ELEMENTS // patches[:, 0].numel())
        strips = [self._multiply(strip) for strip in patches.split(rows, 1)]
        return strips[0] if len(strips) == 1 else torch.cat(strips, 1)

    def _tap_by_tap(self, patches: torch.Tensor) -> torch.Tensor:
        """Computes a depthwise convolution, without its bias, in plain integers."""
        sums = torch.zeros(*patches.shape[:3], *self._weights.shape[1:], dtype=self.dtype)
        taps = (tap for row in patches.unbind(3) for tap in row.unbind(3))
        for tap, weights in zip(taps, self._weights, strict=True):
            sums.addcmul_(tap[..., None], weights)
        return sums.flatten(3)

    def _multiply(self, patches: torch.Tensor) -> torch.Tensor:
        """Computes a dense or grouped convolution, with its bias, as matrix products."""
        groups, _, taps = self._weights.shape
        rows = patches.unflatten(5, (groups, -1)).movedim(5, 0).reshape(groups, -1, taps)
        pieces = zip(
            rows.split(self._taps_per_product, 2), self._weights.split(self._taps_per_product, 2), strict=True
        )
        products = functools.reduce(torch.Tensor.add_, ((x @ weights.mT).double() for x, weights in pieces))
        products = products.transpose(0, 1)
        sums = torch.add(self._bias.view(groups, -1), products[..., :-1], alpha=self._step)
        return sums.addcmul_(products[..., -1:], self._offset).reshape(*patches.shape[:3], -1)
