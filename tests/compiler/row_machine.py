"""Runs the row unit's instructions as `bitdial_spec.isa` and `bitdial_spec.layers.rows` describe them."""

import math

import numpy as np

from bitdial_spec.isa import ROW_TABLE_CHANNELS, Gains, Operation, Scope, Turn
from bitdial_spec.layers.rows import EXP_TABLE, OPERAND_BITS

LIMIT = 1 << OPERAND_BITS - 1


def statistic(row, x):
    """Returns what is subtracted from each value, and b and e, for the fine values `x`."""
    if row.operation == Operation.EXP:
        return x.max(), 0, 0
    if row.operation == Operation.SCALE:
        assert not (row.other_zero or row.epsilon or row.other_int16)
        total = max(int((x >> 8 & 255).sum()), 1)
        return 0, (2**30 - 1) // (total << 15 >> total.bit_length()), total.bit_length()
    assert row.operation == Operation.RMS or row.count == x.size
    mean = (x.sum() + x.size // 2) // x.size if row.operation == Operation.NORM else 0
    total = int(((x - mean) ** 2).sum()) + row.epsilon
    e = (total.bit_length() + 1) // 2
    return mean, (2**30 - 1) // math.isqrt(total << 30 >> 2 * e), e


class RowUnit:
    def __init__(self, chip):
        self.chip, self.table, self.held, self.latest = chip, None, None, None

    def run(self, instruction):
        self.turn(instruction) if isinstance(instruction, Turn) else self.map(instruction)

    def starts(self, instruction, name):
        outer, inner = np.ogrid[: instruction.outer, : instruction.inner]
        first, down, along = (getattr(instruction, name + end) for end in ("", "_outer_step", "_inner_step"))
        return first + outer * down + inner * along

    def addresses(self, row, name, positions):
        words = -(-positions // 8) * (1 + getattr(row, f"{name}_int16"))
        return self.starts(row, name).reshape(-1, 1) + np.arange(words)

    def codes(self, row, name, positions):
        words = self.chip[self.addresses(row, name, positions)]
        return words.view("<i2" if getattr(row, f"{name}_int16") else "i1").reshape(len(words), -1)

    def fine(self, row, name, skip, channels):
        codes = self.codes(row, name, skip + channels)[:, skip : skip + channels].astype(np.int64)
        return codes if getattr(row, f"{name}_int16") else 256 * (codes - getattr(row, f"{name}_zero"))

    def map(self, row):
        live = slice(row.skip, row.skip + row.channels)
        if row.gains != Gains.KEPT:
            self.table = None
        if row.gains == Gains.LOADED:
            assert live.stop <= ROW_TABLE_CHANNELS
            self.table = self.chip[row.table + np.arange(-(-live.stop // 8) * 8)].view(np.int64)[:, 0]
        if row.scope == Scope.GATHER:
            assert bool(row.resume) == bool(self.held)
            self.held = [
                *(self.held or ()),
                self.fine(row, "other", row.other_skip, row.other_channels).ravel(),
            ]
            if not row.hold:
                self.latest, self.held = (row.operation, statistic(row, np.concatenate(self.held))), None
            return
        x = self.fine(row, "source", row.skip, row.channels)
        if row.operation == Operation.RESCALE:
            centre, b, e = 0, row.multiplier, 0
        elif row.operation == Operation.PRODUCT:
            assert not row.skip
            centre, b, e = 0, self.fine(row, "other", 0, row.channels), 0
        elif row.scope == Scope.APPLY:
            operation, (centre, b, e) = self.latest
            assert operation == row.operation
        else:
            other, self.latest = self.fine(row, "other", row.other_skip, row.other_channels), None
            centre, b, e = np.array([statistic(row, each) for each in other]).T[..., None]
        if row.operation == Operation.EXP:
            t = (centre - x) * row.multiplier >> row.shift
            result = (np.array(EXP_TABLE)[t % 128] >> np.minimum(t // 128, 8)) + 1 >> 1
        else:
            result = self.rescaled(row, (x - centre) * b >> np.clip(e + row.shift, 0, 31), live)
        codes = self.codes(row, "target", live.stop)
        codes[:, live], codes[:, live.stop :] = result, row.blank
        addresses = self.addresses(row, "target", live.stop)
        self.chip[addresses] = codes.view(np.int8).reshape(*addresses.shape, 8)

    def rescaled(self, row, scaled, live):
        gain, offset, shift = row.gain, row.offset, 8 + 4 * row.gain_shift
        if row.gains != Gains.UNIFORM:
            gain, offset = (
                ((self.table[live] >> n) + LIMIT) % (2 * LIMIT) - LIMIT for n in (0, OPERAND_BITS)
            )
        result = (np.clip(scaled, -LIMIT, LIMIT - 1) * gain + (1 << shift - 1) >> shift) + offset
        return np.clip(result, 256 * row.low, 256 * row.high + 255) >> (0 if row.target_int16 else 8)

    def turn(self, turn):
        line, word = np.divmod(np.arange(8 * turn.units), 1 << turn.spread)
        last = np.arange(turn.inner)[:, None] == turn.inner - 1
        read = self.starts(turn, "source")[..., None] + line * turn.line_step + word
        real = np.broadcast_to((line < turn.lines) & ~(last & (word >= turn.last_words)), read.shape)
        units = np.where(real[..., None], self.chip[read * real], np.int8(turn.blank)).reshape(-1, 8, 8)
        if turn.operation == Operation.TURN:
            words = units.swapaxes(1, 2)
        else:
            bits = np.unpackbits((units.view(np.uint8) ^ 0x80).reshape(-1, 1, 64), axis=1)
            words = np.packbits(bits, axis=2, bitorder="little").view(np.int8)
        steps = np.cumsum([0, *[turn.even_step, turn.odd_step] * 4])[:8]
        written = self.starts(turn, "target").reshape(-1, 1, 1) + np.arange(turn.units)[:, None] + steps
        assert not np.isin(written, read[real]).any()
        self.chip[written.reshape(-1, 8)] = words
