"""Lowers the layers that never mix channels: depthwise convolution, pooling and gating."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.config import WORD_BYTES
from bitdial_spec.errors import BitdialError
from bitdial_spec.hardware import SHORTEST_PASS
from bitdial_spec.isa import Compute, Mode
from bitdial_spec.layers import AveragePool, Factor, Finish, Gate, MaxPool, Window

from ..ir import Axis, Piece, ceil_div
from .builder import LARGEST_SUM, Builder, TableEntries, Value, pad_to, window_along, window_axes
from .shuffle import UNITY, select_channels
from .sweeps import quickest_parts, tap_order

SEPARABLE = 0.8
"""A max pool is done one axis at a time only if that takes less than this fraction of the passes."""
SEPARABLE_PIXELS = 32
"""It also needs this many outputs. With fewer, loading the second step's tables costs more than is saved."""


def channelwise(
    builder: Builder,
    source: Value,
    axes: tuple[Axis, Axis],
    entries: NDArray[np.uint64],
    weights: NDArray[np.int8] | None = None,
    **fields: int,
) -> list[Piece]:
    """Returns the pieces that run a layer on the depthwise engine. `weights` is (taps, channels)."""
    config = builder.config
    words = entries.shape[1] // WORD_BYTES
    pieces = []
    for repeats, rows, columns, sweep in quickest_parts(*axes, words, Compute(**fields), config):
        run = min(config.tile_words >> fields.get("int16_residual", 0), words * repeats)
        if weights is not None:
            taps = pad_to(weights[tap_order(rows, columns, sweep)], 1, WORD_BYTES)
            taps = pad_to(np.tile(taps, repeats), 1, run * WORD_BYTES)
            size = len(taps) * config.tile_words
            taps = pad_to(taps.reshape(len(taps), -1, run * WORD_BYTES), 2, config.columns)
            address = builder.constant(taps.transpose(1, 0, 2))
            fields |= {"weights": address, "plane_words": size, "weights_tile_step": size}
        operation = builder.operation(np.tile(entries, repeats), run, run=run, source_tile_step=run, **fields)
        pieces.append(
            Piece(operation=operation, rows=rows, columns=columns, source=source.buffer, sweep=sweep)
        )
    return pieces


def _pool(
    builder: Builder, source: Value, axes: tuple[Axis, Axis], factor: Factor, bias: int, **fields: int
) -> list[Piece]:
    """Returns the pieces for a max or an average pool. `fields` holds the mode and the padding value."""
    entries = TableEntries(bias, factor.multiplier, factor.shift, -1).pack(np.ones(source.channels, bool))
    rows, columns = axes
    config = builder.config
    if source.channels < 2 * config.columns or columns.positions > 1 or columns.padded(source.pixel_words):
        return channelwise(builder, source, axes, entries, None, planes=8, **fields)

    # The output is a single column, as in global pooling, so a pass would have too few pixels to be
    # efficient. All full tiles of channels have the same table, so they can be treated as that row's pixels.
    def pass_cycles(words: int) -> int:
        tiles = source.channels // WORD_BYTES // words
        rest = ceil_div(source.pixel_words - tiles * words, config.tile_words)
        return sum(max(count * rows.positions, SHORTEST_PASS) for count in (tiles, *[1] * rest))

    words = min(range(config.tile_words, 0, -1), key=pass_cycles)
    tiles, step = source.channels // WORD_BYTES // words, words * columns.target_step // source.pixel_words
    lined_up = columns._replace(positions=tiles + 1, stride=words, target_step=step)
    parts = (
        (lined_up.part(0, tiles), entries[:, : words * WORD_BYTES]),
        (lined_up.part(tiles, 1), entries[:, tiles * words * WORD_BYTES :]),
    )
    return [
        piece
        for axis, table in parts
        if table.size
        for piece in channelwise(builder, source, (rows, axis), table, None, planes=8, **fields)
    ]


def lower_max_pool(builder: Builder, layer: MaxPool) -> None:
    """Adds a max pool. If its windows overlap heavily, it pools along the rows first and then down the
    columns.
    """
    source, target, window = builder.values[layer.source], builder.values[layer.target], layer.window

    def add(source: Value, target: Value, window: Window, factor: Factor, finish: Finish) -> None:
        axes = window_axes(source, target, window)
        fields = {"mode": Mode.MAX, "fill": -128, **builder.residual_fields(finish)}
        pieces = _pool(builder, source, axes, factor, -128 - source.zero_point, **fields)
        builder.add(layer.name, target, builder.requantized(pieces, finish, target))

    config, (height, width) = builder.config, window.kernel
    draining = ceil_div(min(config.columns, source.pixel_words * WORD_BYTES), config.lanes) - 1
    in_turn = (width + draining) * source.height / target.height + height
    if in_turn < SEPARABLE * height * width and target.height * target.width >= SEPARABLE_PIXELS:
        shape = source.height, target.width, source.channels
        across = Value.new(f"{layer.target}, along the rows", shape, source.zero_point)
        add(source, across, window_along(window, False, True), UNITY, Finish(zero_point=source.zero_point))
        source, window = across, window_along(window, True, False)
    add(source, target, window, layer.factor, layer.finish)


def lower_average_pool(builder: Builder, layer: AveragePool) -> None:
    """Adds an average pool, with separate pieces for each rectangle of outputs that has its own divisor."""
    source, target = builder.values[layer.source], builder.values[layer.target]
    rows, columns = window_axes(source, target, layer.window)
    taps = min(rows.taps, source.height) * min(columns.taps, source.width)
    if taps * 255 > LARGEST_SUM:
        most = LARGEST_SUM // 255
        raise BitdialError(f"it averages {taps} elements, and the accumulators can sum {most}")
    pieces = []
    fields = {"mode": Mode.SUM, "fill": source.zero_point, **builder.residual_fields(layer.finish)}
    for (row_divisor, y), (column_divisor, x) in itertools.product(
        _by_divisor(rows, layer.row_divisors), _by_divisor(columns, layer.column_divisors)
    ):
        factor = layer.factors[row_divisor * column_divisor]
        pieces += _pool(builder, source, (y, x), factor, 0, **fields)
    builder.add(layer.name, target, builder.requantized(pieces, layer.finish, target))


def _by_divisor(axis: Axis, divisors: tuple[int, ...]) -> Iterator[tuple[int, Axis]]:
    """Yields each run of positions that share a divisor, as the divisor and that part of the axis."""
    first = 0
    for divisor, run in itertools.groupby(divisors):
        count = len(list(run))
        yield divisor, axis.part(first, count)
        first += count


def lower_gate(builder: Builder, layer: Gate) -> None:
    """Adds a gate, as a 1x1 depthwise convolution whose weights are the gate's codes."""
    source, gate, target = (builder.values[name] for name in (layer.source, layer.gate, layer.target))
    config = builder.config
    run = min(config.tile_words >> builder.int16_residual(layer.finish), source.pixel_words)
    # Weights are read in whole tiles, so pad each tile of the gate to that length.
    if run < config.tile_words or gate.pixel_words % run:
        tiles = pad_to(np.arange(gate.channels), 0, run * WORD_BYTES, -1).reshape(-1, run * WORD_BYTES)
        gate = select_channels(builder, layer.name, gate, pad_to(tiles, 1, config.columns, -1).ravel())
    # At 8 bits a code g has the level 2g + 1, so this weight zero point leaves 2 * (g - zero point).
    multipliers, shifts = np.broadcast_to(layer.factors, (2, source.channels))
    entries = TableEntries(0, multipliers, shifts, 2 * gate.zero_point + 1)
    operation = builder.operation(
        entries.pack(np.ones(source.channels, bool)),
        run,
        mode=Mode.DEPTHWISE,
        planes=8,
        fetch_waits=1,
        plane_words=config.tile_words,
        weights_tile_step=config.tile_words,
        run=run,
        source_tile_step=run,
        fill=source.zero_point,
    )
    rows, columns = window_axes(source, target, Window())
    piece = Piece(operation=operation, rows=rows, columns=columns, source=source.buffer, gate=gate.buffer)
    builder.add(layer.name, target, builder.requantized([piece], layer.finish, target))
