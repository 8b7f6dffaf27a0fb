"""Packs an input of fewer than eight channels, so that the first convolution fills the array's rows.

No weight level is zero, so a window cannot skip bytes, and padding each pixel to a whole word would leave
most rows of the array idle. The host therefore sends an image in bands of eight rows, in which the bytes of
each column are together. For every output row, the core then selects bytes to form packed pixels, each of
which holds several of the rows that the kernel reads. A 1-D signal is sent as it is, with no padding.
"""

import math
from typing import NamedTuple

import numpy as np

from bitdial_spec.config import WORD_BYTES, Config
from bitdial_spec.layers import Conv, Finish, Window

from ..ir import Axis, Buffer, Integers, Piece, ceil_div, round_up
from .builder import Builder, Value, pad_to
from .im2col import ArrayOperands
from .passes import quickest
from .shuffle import select_bytes

BAND_ROWS = WORD_BYTES
MOST_TAPS = 4
"""The most packed rows that a kernel is spread over."""


class _Layout(NamedTuple):
    """How an image is packed for one convolution.

    Each output row gets `len(slots)` packed rows, and its kernel reads `taps` packed rows, starting at the
    first of those. If there are more taps than rows, the kernel also reads what was packed for the next
    output row, as its own lower part. A 7x7x3 kernel at stride 2 then needs two words for each column and not
    three.
    """

    slots: Integers
    """What each byte of a packed pixel holds: `row * channels + channel` from the kernel's top row, or -1."""
    taps: int


def worth_packing(builder: Builder, source: Value, conv: Conv) -> bool:
    """Returns whether a convolution can read a packed input, and is estimated to be faster if it does."""
    _, height, width, channels = conv.weights.shape
    if conv.groups > 1 or channels >= WORD_BYTES:
        return False
    window, config = conv.window, builder.config
    if source.height == 1:
        if height > 1 or window.pads[0] or window.dilation[1] > 1:
            return False
        words = ceil_div(width * channels, WORD_BYTES)
        packed = _computing(builder, conv, words, 1) + _writing(words, config)
    else:
        packed = min(_best_layout(builder, conv)[0], _whole_window_cycles(builder, conv))
    loading = math.prod(window.stride) * (WORD_BYTES - channels) / config.memory_bytes_per_cycle
    return packed < _computing_rows(builder, conv, 1, height) + loading


def _computing(builder: Builder, conv: Conv, run: int, positions: int) -> float:
    """Estimates the array's cycles for one output pixel, if that reads `positions` runs of `run` words."""
    pixels = builder.config.accumulator_depth
    return quickest(builder.array_shape(conv, run, positions, pixels), builder.config)[0] / pixels


def _computing_rows(builder: Builder, conv: Conv, words: int, rows: int) -> float:
    """Estimates the same for a kernel of `rows` rows, over pixels of `words` words."""
    width = conv.window.kernel[1]
    if conv.window.dilation[1] == 1:
        return _computing(builder, conv, width * words, rows)
    return _computing(builder, conv, words, rows * width)


def _writing(words: int, config: Config) -> float:
    """Estimates the cycles that it takes to write some packed words, from few words of the source."""
    return 1.2 * words * WORD_BYTES / config.lanes


def _whole_window_cycles(builder: Builder, conv: Conv) -> float:
    """Estimates the cycles for one output pixel if its whole window is packed, including that packing."""
    config, window = builder.config, conv.window
    words = ceil_div(conv.weights[0].size, WORD_BYTES)
    # Each tile of the packed pixel takes a pass over every chunk of every band that the window touches.
    bands = 1 + (window.span(0, 1) - 1) / BAND_ROWS
    chunks = math.ceil(((window.span(1, 1) - 1) * conv.weights.shape[3] + 2) / config.banks)
    selecting = ceil_div(words, config.tile_words) * (bands * chunks - 0.5)
    return _computing(builder, conv, words, 1) + selecting + words * WORD_BYTES / config.lanes


def _best_layout(builder: Builder, conv: Conv) -> tuple[float, _Layout]:
    """Returns the estimated cycles for one output pixel with its share of the packing, and their layout."""

    def cycles(layout: _Layout) -> float:
        rows, words = len(layout.slots), layout.slots.shape[1] // WORD_BYTES
        writing = _writing(rows * words * conv.window.stride[1], builder.config)
        return _computing_rows(builder, conv, words, layout.taps) + writing

    kernel, step = _kernel_bytes(conv), conv.window.stride[0] * conv.weights.shape[3]
    layouts = (
        _layout(kernel.tolist(), step, rows, taps, words)
        for taps in range(1, MOST_TAPS + 1)
        for rows in range(1, max(taps, 2))
        for words in [ceil_div(len(kernel), taps * WORD_BYTES)]
    )
    best = min(filter(None, layouts), key=cycles)
    return cycles(best), best


def _kernel_bytes(conv: Conv) -> Integers:
    """Returns the bytes that one column of the kernel reads, numbered as in `_Layout.slots`."""
    _, height, _, channels = conv.weights.shape
    return (np.arange(height)[:, None] * conv.window.dilation[0] * channels + np.arange(channels)).ravel()


def _layout(kernel: list[int], step: int, rows: int, taps: int, words: int) -> _Layout | None:
    """Returns a layout with this many rows, taps and words a pixel, or None if the kernel does not fit it.

    `step` is how far the kernel moves from one output row to the next. A byte that several taps read must
    meet a different weight of the kernel each time, because there is no zero weight to ignore it with.
    """
    slots, left = np.full((rows, words * WORD_BYTES), -1), set(kernel)
    for row in range(rows):
        used = 0
        for byte in kernel:
            served = {byte + again * step for again in range(ceil_div(taps - row, rows))}
            if used < slots.shape[1] and served <= left:
                slots[row, used], used, left = byte, used + 1, left - served
    return None if left or (slots[:, 0] < 0).any() else _Layout(slots, taps)


def banded(source: Value) -> Value:
    """Returns the input with a buffer of the size that the host sends."""
    if source.height == 1:
        words = ceil_div(source.width * source.channels, WORD_BYTES)
    else:
        words = ceil_div(source.height, BAND_ROWS) * source.width * source.channels
    return source._replace(buffer=Buffer(source.buffer.name, words))


def pack(builder: Builder, conv: Conv, source: Value, target: Value) -> list[ArrayOperands]:
    """Adds the packing stages, and returns the convolutions to run on what they write.

    If it returns n of them, the kth computes every nth output pixel, starting at pixel k.
    """
    if source.height > 1:
        cycles, layout = _best_layout(builder, conv)
        if cycles <= _whole_window_cycles(builder, conv):
            return [_pack_image(builder, conv, source, target, layout)]
        return [_pack_windows(builder, conv, source, target)]
    outputs, _, width, channels = conv.weights.shape
    length, step = width * channels, conv.window.stride[1] * channels
    period = WORD_BYTES // math.gcd(step, WORD_BYTES)
    long = target.width >= period * builder.config.accumulator_depth
    if long and length % WORD_BYTES == 0 and period * step < length:
        return [_shift_signal(builder, conv, source, phase, period) for phase in range(period)]
    packed = _pack_signal(builder, conv, source, target, period)
    return [ArrayOperands(packed, Window(), conv.weights.reshape(outputs, 1, 1, length))]


def _pack_image(builder: Builder, conv: Conv, source: Value, target: Value, layout: _Layout) -> ArrayOperands:
    outputs, _, width, channels = conv.weights.shape
    window, (slots, taps) = conv.window, layout
    rows, pixel_bytes = slots.shape
    # Make each line end where a kernel ends, so that a strip passes on only rows that are read again.
    lead = -taps % rows
    shape = target.height - 1 + (lead + taps) // rows, rows * source.width, pixel_bytes
    packed = Value.new(f"{conv.source}, packed", shape, source.zero_point)
    step = window.stride[0] * channels
    pieces = []
    for place in range(rows):
        line, row = divmod(place - lead, rows)
        pieces += _pack_row(builder, window, source, packed, slots[row], line * step, place * source.width)
    builder.add(conv.name, packed, builder.requantized(pieces, Finish(zero_point=source.zero_point), packed))

    # Rearrange the weights to match the packed bytes.
    again, row = np.divmod(np.arange(taps), rows)
    read = slots[row] + again[:, None] * step
    weights = conv.weights.transpose(0, 2, 1, 3).reshape(outputs, width, -1)
    weights = weights.take(np.searchsorted(_kernel_bytes(conv), read), 2, mode="clip") * (slots[row] >= 0)
    across = Window(
        kernel=(taps, width),
        stride=(rows, window.stride[1]),
        dilation=(1, window.dilation[1]),
        pads=(-lead, window.pads[1]),
    )
    return ArrayOperands(
        packed._replace(height=rows * packed.height, width=source.width), across, weights.swapaxes(1, 2)
    )


def _pack_windows(builder: Builder, conv: Conv, source: Value, target: Value) -> ArrayOperands:
    """Adds a stage that copies each output's whole window into one pixel, so that few rows are idle."""
    window, column_words = conv.window, source.channels
    slots = np.tile(_kernel_bytes(conv), window.kernel[1])
    offsets = np.arange(window.kernel[1]).repeat(len(slots) // window.kernel[1]) * window.dilation[1]
    packed = Value.new(f"{conv.source}, packed", (target.height, target.width, len(slots)), source.zero_point)
    columns = Axis(
        positions=target.width,
        origin=-window.pads[1] * column_words,
        stride=window.stride[1] * column_words,
        extent=source.width * column_words,
        target_step=packed.pixel_words,
    )
    pieces = _select_rows(builder, window, source, packed, columns, slots, offsets)
    builder.add(conv.name, packed, builder.requantized(pieces, Finish(zero_point=source.zero_point), packed))
    return ArrayOperands(packed, Window(), conv.weights.swapaxes(1, 2).reshape(len(conv.weights), 1, 1, -1))


def _pack_row(
    builder: Builder,
    window: Window,
    source: Value,
    packed: Value,
    slots: Integers,
    shift: int,
    first_pixel: int,
) -> list[Piece]:
    """Returns pieces that fill each line of `packed` from `first_pixel` on, with the bytes `slots
    + shift`.
    """
    channels = source.channels
    most = max(min(builder.config.tile_words // packed.pixel_words, builder.config.banks // channels), 1)
    fold = max(n for n in range(1, most + 1) if source.width % n == 0)
    columns = Axis(
        positions=source.width // fold,
        stride=fold * channels,
        extent=source.width * channels,
        target=first_pixel * packed.pixel_words,
        target_step=fold * packed.pixel_words,
    )
    offsets = np.arange(fold).repeat(len(slots))
    return _select_rows(builder, window, source, packed, columns, np.tile(slots, fold), offsets, shift)


def _select_rows(
    builder: Builder,
    window: Window,
    source: Value,
    packed: Value,
    columns: Axis,
    slots: Integers,
    offsets: Integers,
    shift: int = 0,
) -> list[Piece]:
    """Returns pieces whose output byte b is byte `slots[b] + shift` of the column `offsets[b]` further on.

    There is a piece for each place within a band at which the kernel's top row can lie.
    """
    channels, live = source.channels, slots >= 0
    period = BAND_ROWS // math.gcd(window.stride[0], BAND_ROWS)
    pieces = []
    for phase in range(min(period, packed.height)):
        top = (phase * window.stride[0] - window.pads[0]) * channels + shift
        bands, within = np.divmod(top + np.where(live, slots, slots[0]), BAND_ROWS * channels)
        rows = Axis(
            positions=ceil_div(packed.height - phase, period),
            origin=int(bands[0]),
            stride=period * window.stride[0] // BAND_ROWS,
            taps=int(bands.max() - bands[0]) + 1,
            dilation=1,
            extent=ceil_div(source.height, BAND_ROWS),
            target=phase * packed.row_words,
            target_step=period * packed.row_words,
        )
        picks = np.where(live, within + offsets * channels * BAND_ROWS, -1)
        pieces += select_bytes(builder, source, (rows, columns), picks, taps=bands - bands[0])
    return pieces


def _shift_signal(builder: Builder, conv: Conv, source: Value, phase: int, period: int) -> ArrayOperands:
    """Returns the convolution for every `period`th output of a 1-D signal, starting at output `phase`.

    The kernel must be whole words long. It then needs only a shifted copy of the signal in which those
    outputs' windows start on word boundaries.
    """
    window, channels, words = conv.window, source.channels, source.buffer.words
    step = window.stride[1] * channels
    origin, skipped = divmod(phase * step - window.pads[1] * channels, WORD_BYTES)
    signal = source._replace(width=words, channels=WORD_BYTES)
    if skipped:
        # The copy starts one pixel early, because the shift moves the signal's first bytes there.
        run = builder.config.tile_words
        shape = 1, 1 + ceil_div(words, run), run * WORD_BYTES
        copy = Value.new(f"{conv.source}, {skipped} bytes on", shape, source.zero_point)
        columns = Axis(positions=copy.width, origin=-run, stride=run, extent=words, target_step=run)
        pieces = select_bytes(builder, source, (Axis(), columns), skipped + np.arange(copy.channels))
        builder.add(conv.name, copy, builder.requantized(pieces, Finish(zero_point=source.zero_point), copy))
        signal, origin = copy._replace(width=copy.buffer.words, channels=WORD_BYTES), origin + run
    weights = conv.weights.reshape(len(conv.weights), 1, -1, WORD_BYTES)
    across = Window(kernel=(1, weights.shape[2]), stride=(1, period * step // WORD_BYTES), pads=(0, -origin))
    return ArrayOperands(signal, across, weights)


def _pack_signal(builder: Builder, conv: Conv, source: Value, target: Value, period: int) -> Value:
    """Adds a stage that copies each output's whole window of a 1-D signal into one pixel, and returns it.

    The pattern repeats every `period` outputs, when a window has the same place in its word again.
    """
    window, channels = conv.window, source.channels
    step, length = window.stride[1] * channels, window.kernel[1] * channels
    origin, skipped = divmod(-window.pads[1] * channels, WORD_BYTES)
    picks = pad_to(skipped + np.arange(period)[:, None] * step + np.arange(length), 1, WORD_BYTES, -1)
    shape = 1, ceil_div(target.width, period), picks.size
    periods = Value.new(f"{conv.source}, packed", shape, source.zero_point)
    columns = Axis(
        positions=periods.width,
        origin=origin,
        stride=period * step // WORD_BYTES,
        extent=source.buffer.words,
        target_step=periods.pixel_words,
    )
    pieces = select_bytes(builder, source, (Axis(), columns), picks.ravel())
    builder.add(
        conv.name, periods, builder.requantized(pieces, Finish(zero_point=source.zero_point), periods)
    )
    return periods._replace(width=round_up(target.width, period), channels=length)
