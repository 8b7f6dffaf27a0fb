"""Runs an image as `bitdial_spec.isa` describes, in the least convenient order that its waits allow.

It checks the compiler on any configuration without building a core.
"""

import itertools

import numpy as np

from bitdial_sim.benches.row_model import RowModel
from bitdial_spec import isa
from bitdial_spec.config import LOOKUP_SLOTS
from bitdial_spec.fields import bit_fields
from bitdial_spec.isa import LOOKUP_SETS, Mode, Opcode, queue_of, waits_of
from bitdial_spec.layers import CHANNEL_TABLES, FIXED_BITS, FRACTION_BITS
from bitdial_spec.packing import BLANK_SHIFT, TableEntry

ORDERS = [
    (*order[:place], 3, *order[place:])
    for place in (0, 3, 1, 2)
    for order in itertools.permutations(range(3))
]
"""The priorities among the queues."""


def decode(image):
    return isa.decode(image.data[image.program_offset : image.program_offset + image.program_bytes])


class Machine:
    def __init__(self, image, seed=0):
        random = np.random.default_rng(seed)
        self.image, self.config = image, image.config
        self.order = ORDERS[seed % len(ORDERS)]
        self.memory, self.chip = (
            random.integers(-128, 128, (words, 8), np.int8)
            for words in (image.size // 8, self.config.scratchpad_words)
        )
        self.lookups = random.integers(-128, 128, (LOOKUP_SLOTS, 256, CHANNEL_TABLES), np.int8)
        self.write(0, image.data)

    def write(self, offset, data):
        self.memory.reshape(-1)[offset : offset + len(data)] = np.frombuffer(data, np.int8)

    def run(self, codes, widths):
        image = self.image
        for name, place in image.inputs.items():
            self.write(place.offset, place.pack(codes[name]))
        self.widths = [widths[name] for name in image.width_layers]
        queues, done = [[], [], [], []], [0, 0, 0, 0]
        for instruction in decode(image):
            waits = waits_of(instruction)
            assert all(wait <= len(queue) for wait, queue in zip(waits, queues, strict=True))
            queues[queue_of(instruction)].append((instruction, waits))
        self.unwritten, rows = [], RowModel(self.chip)
        while ready := [
            queue
            for queue in self.order
            if done[queue] < len(queues[queue]) and np.less_equal(queues[queue][done[queue]][1], done).all()
        ]:
            queue = ready[0]
            instruction = queues[queue][done[queue]][0]
            # A compute's results arrive only when something waits for them, or at once.
            self.settle(done[1] if self.order[-1] == 1 else instruction.wait_computes)
            if queue == 1:
                self.compute(instruction, done[1])
            else:
                rows.run(instruction) if queue == 3 else self.transfer(instruction)
            done[queue] += 1
        assert done == [len(queue) for queue in queues]
        data = self.memory.tobytes()
        return {
            n: p.unpack(data[p.offset : p.offset + p.size]) for n, p in (image.outputs | image.kept).items()
        }

    def settle(self, count):
        while self.unwritten and self.unwritten[0][0] < count:
            _, addresses, words = self.unwritten.pop(0)
            self.chip[addresses % len(self.chip)] = words

    def transfer(self, t):
        outer, inner, run = np.ogrid[: t.outer, : t.inner, : t.run]
        memory = t.memory + outer * t.memory_outer_step + inner * t.memory_inner_step + run
        chip = t.chip + outer * t.chip_outer_step + inner * t.chip_inner_step + run
        if t.opcode in (Opcode.STORE, Opcode.TRACE):
            assert memory.min() * 8 >= len(self.image.data)
            self.memory[memory] = self.chip[chip]
        elif t.opcode == Opcode.LOAD:
            self.chip[chip] = self.memory[memory]
        elif t.chip >= LOOKUP_SETS:
            self.lookups.reshape(-1, 8)[chip - LOOKUP_SETS] = self.memory[memory]
        else:  # A single table spoils the whole of its slot.
            rows = self.lookups.reshape(-1, 8, CHANNEL_TABLES)
            rows[chip] = ~self.memory[memory][..., None]
            rows[chip, :, 0] = self.memory[memory]

    def fetch(self, address, words):
        assert address * 8 % self.config.stream_bytes == 0 and address + words <= len(self.memory)
        return self.memory[address : address + words]

    def windows(self, c, tile, words):
        """Returns the source bytes that an instruction reads, as (height, width, kernel positions, bytes)."""
        taps = [c.taps] * (c.kernel_width - 1) + [c.last_taps]
        assert max(taps) <= (self.config.depthwise_taps if c.mode in (Mode.DEPTHWISE, Mode.SUM) else 1)
        y, x, i, tap, k = np.ogrid[: c.height, : c.width, : c.kernel_height, : sum(taps), :words]
        j, later = np.repeat(range(len(taps)), taps)[tap], np.concatenate(list(map(np.arange, taps)))[tap]
        along = (x + later) * c.source_x_step + j * c.source_j_step + k
        row, column = c.row + y * c.row_stride + i * c.row_dilation, c.column + along
        real = (k < c.run) & (row >= 0) & (row < c.rows) & (column >= 0) & (column < c.row_words)
        address = c.source + tile * c.source_tile_step + y * c.source_y_step + i * c.source_i_step + along
        data = np.where(real[..., None], self.chip[address % len(self.chip)], np.int8(c.fill))
        return data.reshape(c.height, c.width, -1, 8 * words).astype(np.float64)

    def levels(self, c, tile, width):
        """Returns a CONV tile's levels, as (kernel positions, channels, bytes of a run's chunks)."""
        config, positions, halves = self.config, c.kernel_height * c.kernel_width, 1 + c.paired
        assert config.fold_planes or not c.tail
        whole = (c.run + (0 if c.tail else config.banks - 1)) // config.banks
        chunks = [1] * whole + [2] * (c.tail >> 1) + [4] * (c.tail & 1)
        assert c.plane_words * 8 == whole * positions * config.block_bytes
        assert not c.tail or c.tail_words * 8 == positions * config.block_bytes
        levels, address = [0] * len(chunks), c.weights + tile * c.weights_tile_step
        top = c.plane_words + c.tail.bit_count() * c.tail_words
        parked = c.parked_at + (tile + 1) * (top + (c.parked == 2) * c.plane_words)
        assert c.parked <= 2 * config.can_park
        for step in range(-(-width // halves)):
            taken = [chunk for chunk, copies in enumerate(chunks) if step % copies == 0]
            words = positions * len(taken) * config.block_bytes // 8
            parked -= words
            data = self.chip[parked : parked + words] if step < c.parked else self.fetch(address, words)
            digits = np.unpackbits(data.view(np.uint8), bitorder="little") * 2.0 - 1
            digits = digits.reshape(positions, len(taken), halves, config.columns // halves, config.rows)
            address += words
            for block, chunk in enumerate(taken):
                copies = chunks[chunk]
                for half, copy in np.ndindex(halves, copies):
                    if (plane := step * halves + (half + 1) * copies - 1 - copy) < width:
                        levels[chunk] += np.split(digits[:, block, half], copies, -1)[copy] * (128 >> plane)
        return np.concatenate(levels, -1)

    def sums(self, c, tile, width, weight_zero):
        config = self.config
        weights, channels = c.weights + tile * c.weights_tile_step, len(weight_zero)
        if c.mode == Mode.CONV:
            assert not (c.resume or c.hold) and channels <= config.columns >> c.paired
            levels = self.levels(c, tile, width)[:, :channels] - weight_zero[:, None]
            x = self.windows(c, tile, levels.shape[2] // 8)
            return np.tensordot(x, levels, ((2, 3), (0, 2))).astype(np.int64)
        x = self.windows(c, tile, config.banks)
        assert c.run <= config.tile_words and (c.tiles == 1 or not (c.resume or c.hold))
        x = x[..., :channels].astype(np.int64) - c.fill
        if c.mode == Mode.MAX:
            return np.maximum(x.max(2), self.held) if c.resume else x.max(2)
        levels = 0
        if c.mode == Mode.DEPTHWISE:
            assert c.plane_words == x.shape[2] * config.tile_words
            codes = (
                self.fetch(weights, c.plane_words).reshape(-1, config.columns)[:, :channels].astype(np.int64)
            )
            levels = 2 * (codes >> 8 - width) + 1 << 8 - width
        return (x * (levels - weight_zero)).sum(2) + (self.held if c.resume else 0)

    def compute(self, c, index):
        assert c.height * c.width <= self.config.accumulator_depth
        assert c.last_words <= c.tile_words <= self.config.tile_words
        width = c.planes or self.widths[c.layer]
        y, x = np.ogrid[: c.height, : c.width]
        for tile in range(c.tiles):
            words = c.last_words if tile + 1 == c.tiles else c.tile_words
            address = c.tables + tile * c.tables_tile_step + c.per_width * (width - 1) * self.config.columns
            entries = self.fetch(address, 8 * words).view(np.int64)[:, 0]
            bias, multiplier, shift, weight_zero = (
                ((entries >> f.offset) - f.values.start) % (1 << f.bits) + f.values.start
                for f in bit_fields(TableEntry).values()
            )
            self.held = self.sums(c, tile, width, weight_zero)
            if c.hold:
                continue
            total = (self.held + bias).astype(np.int32).astype(np.int64)
            limit = 1 << FIXED_BITS - 1
            fixed = np.clip(total * multiplier << FRACTION_BITS >> shift, -limit, limit - 1) + c.offset
            size = 1 + c.int16_residual
            assert c.tile_words * size <= self.config.tile_words and not (c.int16 and c.lookup)
            first = c.residual + tile * c.tile_words * size + y * c.residual_y_step + x * c.residual_x_step
            residual = self.chip[(first[..., None] + np.arange(words * size)) % len(self.chip)]
            residual = residual.view(f"<i{size}").reshape(fixed.shape).astype(np.int64)
            fixed += residual * c.residual_multiplier >> 8 * c.int16_residual
            if c.wide:
                codes = np.ascontiguousarray(fixed, "<i4").view(np.int8)
            elif c.int16:
                codes = np.clip(fixed >> FRACTION_BITS - 8, c.low * 256, c.high * 256 + 255)
                codes = np.ascontiguousarray(np.where(shift == BLANK_SHIFT, 0, codes), "<i2").view(np.int8)
            else:
                codes = np.clip(fixed >> FRACTION_BITS, c.low, c.high)
                if c.lookup:
                    table = multiplier % CHANNEL_TABLES if c.by_channel else 0
                    codes = self.lookups[c.lookup - 1, codes + 128, table]
                codes = np.where(shift == BLANK_SHIFT, c.blank, codes).astype(np.int8)
            scale = 4 if c.wide else 1 + c.int16
            first = c.target + tile * c.tile_words * scale + y * c.target_y_step + x * c.target_x_step
            addresses = first[..., None] + np.arange(words * scale)
            self.unwritten.append((index, addresses, codes.reshape(*addresses.shape, 8)))
