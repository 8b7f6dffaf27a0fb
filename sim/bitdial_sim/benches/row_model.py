"""What ROW instructions do, as `bitdial_spec.isa` says. It shares nothing with the RTL."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitdial_spec.fields import unpack
from bitdial_spec.isa import Gains, Operation, Row, RowLoops, Scope, Turn
from bitdial_spec.layers.rows import EXP_TABLE, GAIN_SHIFTS, MAX_ROW_SHIFT, OPERAND_BITS
from bitdial_spec.packing import RowEntry

Values = NDArray[np.int64]


class RowModel:
    """Runs instructions on `chip`, an int8 array with a row of eight bytes for each word."""

    def __init__(self, chip: NDArray[np.int8]) -> None:
        self.chip = chip
        self._table = np.zeros((2, 0), np.int64)
        self._gathered: list[Values] = []
        self._epsilon = 0
        self._statistic = 0, 0, 0

    def run(self, instruction: Row | Turn) -> None:
        rows = list(itertools.product(range(instruction.outer), range(instruction.inner)))
        if isinstance(instruction, Turn):
            for place in rows:
                self._turn(instruction, place)
            return
        row = instruction
        if row.gains == Gains.LOADED:
            words = self._words(row.table, 8 * _octets(row.skip, row.channels)).view("<u8")
            entries = [unpack(RowEntry, word) for word in words.ravel().tolist()]
            self._table = np.array([(entry.gain, entry.offset) for entry in entries]).T
        if row.scope == Scope.GATHER:
            self._gather(row, rows)
            return
        for place in rows:
            if row.scope == Scope.ROW and row.operation <= Operation.SCALE:
                self._gather(row, [place])
            self._map(row, place)

    def _words(self, first: int, count: int) -> NDArray[np.int8]:
        return self.chip[np.arange(first, first + count) % len(self.chip)]

    def _fine(self, row: Row, side: str, place: tuple[int, int], skip: int, channels: int) -> Values:
        """Returns all the positions of a row's octets, with int8 codes as their upper bytes."""
        int16 = getattr(row, f"{side}_int16")
        words = self._words(_start(row, side, place), _octets(skip, channels) << int16).ravel()
        return words.view("<i2").astype(np.int64) if int16 else words.astype(np.int64) << 8

    def _gather(self, row: Row, places: list[tuple[int, int]]) -> None:
        if not row.resume:
            self._gathered, self._epsilon = [], row.epsilon
        skip, channels = row.other_skip, row.other_channels
        self._gathered += [
            self._fine(row, "other", place, skip, channels)[skip:][:channels] for place in places
        ]
        if row.hold:
            return
        x = np.concatenate(self._gathered)
        if row.operation == Operation.EXP:
            self._statistic = int(x.max()), 0, 0
        elif row.operation == Operation.SCALE:
            total = max(int((x >> 8 & 255).sum()), 1)
            exponent = total.bit_length()
            self._statistic = 0, (2**30 - 1) // (total << 15 >> exponent), exponent
        else:
            standard = row.operation == Operation.NORM
            centre = (int(x.sum()) + row.count // 2) // row.count if standard else row.other_zero << 8
            total = int(((x - centre) ** 2).sum()) + self._epsilon
            exponent = (total.bit_length() + 1) // 2
            self._statistic = centre, (2**30 - 1) // math.isqrt(total << 30 >> 2 * exponent), exponent

    def _map(self, row: Row, place: tuple[int, int]) -> None:
        skip, channels = row.skip, row.channels
        x, target = (self._fine(row, side, place, skip, channels) for side in ("source", "target"))
        b: Any
        centre, b, exponent = self._statistic
        if row.operation == Operation.EXP:
            t = (centre - x) * row.multiplier >> row.shift
            result = ((np.array(EXP_TABLE)[t % 128] >> np.clip(t // 128, 0, 8)) + 1) >> 1 << 8
        else:
            if row.operation == Operation.RESCALE:
                b, exponent = row.multiplier, 0
            elif row.operation == Operation.PRODUCT:
                b, exponent = self._fine(row, "other", place, 0, channels) - (row.other_zero << 8), 0
            a = x - (centre if row.operation == Operation.NORM else row.source_zero << 8)
            limit, shift = 1 << (OPERAND_BITS - 1), GAIN_SHIFTS[row.gain_shift]
            scaled = np.clip(a * b >> min(max(exponent + row.shift, 0), MAX_ROW_SHIFT), -limit, limit - 1)
            gain, offset = (row.gain, row.offset) if row.gains == Gains.UNIFORM else self._table[:, : len(x)]
            result = ((scaled * gain + (1 << shift - 1)) >> shift) + offset
            result = np.clip(result, row.low << 8, row.high << 8 | 255)
        target[skip:] = result[skip:]
        target[skip + channels :] = row.blank << 8
        codes = target.astype("<i2").view(np.int8) if row.target_int16 else (target >> 8).astype(np.int8)
        addresses = _start(row, "target", place) + np.arange(len(codes) // 8)
        self.chip[addresses % len(self.chip)] = codes.reshape(-1, 8)

    def _turn(self, turn: Turn, place: tuple[int, int]) -> None:
        line, word = np.divmod(np.arange(8 * turn.units), 1 << turn.spread)
        words = self.chip[(_start(turn, "source", place) + line * turn.line_step + word) % len(self.chip)]
        words[(line >= turn.lines) | ((place[1] == turn.inner - 1) & (word >= turn.last_words))] = turn.blank
        units = words.reshape(turn.units, 8, 8)
        if turn.operation == Operation.TURN:
            turned = units.transpose(0, 2, 1)
        else:
            digits = np.unpackbits((units.view(np.uint8) ^ 0x80).reshape(turn.units, 1, 64), axis=1)
            turned = np.packbits(digits, axis=2, bitorder="little").view(np.int8)
        steps = np.cumsum([0, *[turn.even_step, turn.odd_step] * 4])[:8]
        addresses = _start(turn, "target", place) + np.arange(turn.units)[:, None] + steps
        self.chip[addresses % len(self.chip)] = turned


def _octets(skip: int, channels: int) -> int:
    return (skip + channels + 7) // 8


def _start(instruction: RowLoops, side: str, place: tuple[int, int]) -> int:
    first, outer, inner = (getattr(instruction, side + name) for name in ("", "_outer_step", "_inner_step"))
    return int(first + place[0] * outer + place[1] * inner)
