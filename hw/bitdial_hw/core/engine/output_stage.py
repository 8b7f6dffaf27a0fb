"""The output stage: the requantizing lanes, with their tables, residuals and lookups."""

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import RAM_LATENCY, delay, delay_line, ram, register, select, split
from bitdial_spec.config import Config
from bitdial_spec.layers import CHANNEL_TABLES
from bitdial_spec.packing import BLANK_SHIFT

from ..layouts import LOOKUP_WRITE, REQUANTIZATION, TABLE_ENTRY, TILE_SLOTS, WORD_BITS, Layouts
from .accumulators import ACCUMULATOR
from .requantizer import Requantizer

INT32_BYTES = 4
SELECT_CYCLES = 1
"""Before the lanes, the stage SELECT picks each lane's total from the beat's group of columns."""
LOOKUP_CYCLES = RAM_LATENCY + 1
"""After the lanes, the stage LOOKUP reads the code's row of the lookup memory and registers it."""

AT = {name: SELECT_CYCLES + cycle for name, cycle in Requantizer.AT.items()}
"""The cycle of each port of a lane, counted from the beat's arrival."""
PACK = AT["code"] + LOOKUP_CYCLES
"""The cycle of the last stage, which chooses an entry, a code or an int32 value, and packs them in words."""


class OutputStage(wiring.Component):
    """Requantizes `lanes` of a pixel's totals in each cycle, and outputs their bytes LATENCY cycles later.

    `beat` says which group of totals to take, and which tile's constants to use. For int32 outputs, a beat
    covers a quarter of the group, and for int16 a half. With four lanes a beat is half a word, and `words`
    holds the last two beats. A beat's `residuals` follow it by RESIDUAL_LAG cycles.

    A tile's constants are written beforehand: its table arrives through `weights`, and `requantization` is
    stored at the same time.
    """

    LATENCY = PACK + 1
    RESIDUAL_LAG = AT["residual"]

    def __init__(self, config: Config) -> None:
        self.config, self.layouts = config, Layouts(config)
        super().__init__(
            {
                "weights": In(self.layouts.weights),
                "requantization": In(REQUANTIZATION),
                "lookup_write": In(LOOKUP_WRITE),
                "beat": In(self.layouts.beat),
                "totals": In(ACCUMULATOR).array(config.columns),
                "residuals": In(self.layouts.residual_bits * config.lanes),
                "words": Out(WORD_BITS).array(self.layouts.output_words),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lanes = self.config.lanes
        beats = [self.beat]
        for _ in range(AT["code"]):
            beats.append(register(m, beats[-1]))
        requantization = self._requantization(m, beats)
        weights = register(m, self.weights)
        lookup_write = register(m, self.lookup_write)

        codes, fixed_values, int16s = [], [], []
        for index in range(lanes):
            m.submodules[f"lane_{index}"] = lane = Requantizer(residual_bits=self.layouts.residual_bits)
            m.d.comb += [
                lane.total.eq(
                    register(m, select(self.beat.group, self.totals[index::lanes]), name=f"total_{index}")
                ),
                lane.residual.eq(split(self.residuals, len(lane.residual))[index]),
            ]
            for name in ("bias", "multiplier", "shift"):
                m.d.comb += getattr(lane, name).eq(
                    self._table(m, weights, index, name, beats[AT[name] - RAM_LATENCY])
                )
            for name in ("residual_multiplier", "offset", "low", "high"):
                m.d.comb += getattr(lane, name).eq(requantization[AT[name]][name])
            blank = delay(m, lane.shift == BLANK_SHIFT, AT["code"] - AT["shift"], name=f"blank_{index}")
            codes.append(self._look_up(m, index, lane, blank, requantization[AT["code"]], lookup_write))
            int16s.append(Mux(blank, 0, Cat(lane.fraction, lane.code)))
            fixed_values.append(lane.fixed)

        quarter = beats[AT["fixed"]].quarter
        per_beat = lanes // INT32_BYTES
        int32s = [Signal(signed(32), name=f"int32_{index}") for index in range(per_beat)]
        merging = PACK - self.config.transformers
        for index, value in enumerate(int32s):
            m.d.comb += value.eq(
                delay_line(
                    m,
                    select(quarter, fixed_values[index::per_beat]),
                    merging - AT["fixed"],
                    name=f"int32_{index}",
                )
            )
        long_values, is_long = Cat(int32s), requantization[PACK].wide
        if self.config.transformers:
            half = register(
                m, select(beats[AT["code"]].quarter, split(Cat(int16s), 8 * lanes)), name="int16s"
            )
            long_values = register(
                m, Mux(requantization[merging].wide, long_values, half), name="long_values"
            )
            is_long = register(m, requantization[merging].wide | requantization[merging].int16)
        chosen = Mux(is_long, long_values, Cat(codes))
        if lanes < WORD_BITS // 8:
            latest = register(m, chosen, name="half_word")
            m.d.comb += self.words[0].eq(Cat(register(m, latest), latest))
        else:
            for word, part in zip(self.words, split(chosen, WORD_BITS), strict=True):
                m.d.comb += word.eq(register(m, part, name="output_word"))
        return m

    def _requantization(self, m: Module, beats: list[Value]) -> dict[int, Value]:
        """Returns, for each cycle of the pipeline, the instruction's constants for the beat there."""
        # They are read early enough to pass through one register before their first use.
        arrival = AT["residual_multiplier"] - 1
        m.submodules.requantizations = memory = ram(REQUANTIZATION.size, TILE_SLOTS)
        read, write = memory.read_port(), memory.write_port()
        m.d.comb += [
            write.en.eq(self.weights.table),
            write.addr.eq(self.weights.slot),
            write.data.eq(self.requantization),
            read.addr.eq(beats[arrival - RAM_LATENCY].slot),
        ]
        requantization = {arrival: REQUANTIZATION(read.data)}
        for cycle in range(arrival, PACK):
            requantization[cycle + 1] = register(
                m, requantization[cycle], name=f"requantization_d{cycle + 1}"
            )
        return requantization

    def _table(self, m: Module, weights: Value, lane: int, name: str, beat: Value) -> Value:
        """Stores one field of a lane's table entries, and returns the one for `beat` a cycle later."""
        per_word = self.layouts.stream_words
        field = TABLE_ENTRY(split(weights.data, WORD_BITS)[lane % per_word])[name]
        lane_bits = exact_log2(self.config.lanes // per_word)
        group = weights.index[lane_bits:][: len(beat.group)]
        m.submodules[f"{name}_{lane}"] = memory = ram(len(field), TILE_SLOTS * self.layouts.groups)
        read, write = memory.read_port(), memory.write_port()
        m.d.comb += [
            write.en.eq(weights.table & (weights.index[:lane_bits] == lane // per_word)),
            write.addr.eq(Cat(group, weights.slot)),
            write.data.eq(field),
            read.addr.eq(Cat(beat.group, beat.slot)),
        ]
        return read.data

    def _look_up(
        self, m: Module, index: int, lane: Requantizer, blank: Value, requantization: Value, update: Value
    ) -> Value:
        """Returns a lane's final code in the stage PACK: a table's entry, `blank`, or the code itself.

        A row of the memory holds a code's entries in all the tables of a set. That still fits one block RAM,
        and lets a set be written as quickly as a single table.
        """
        code = lane.code
        low_bits = lane.multiplier[: exact_log2(CHANNEL_TABLES)]
        low_bits = delay(m, low_bits, AT["code"] - AT["multiplier"], name=f"multiplier_low_{index}")
        table = delay(
            m, Mux(requantization.by_channel, low_bits, 0), LOOKUP_CYCLES, name=f"lookup_table_{index}"
        )
        memory = ram(len(update.entries), 1 << len(update.address))
        m.submodules[f"lookup_{index}"] = memory
        read, write = memory.read_port(), memory.write_port()
        m.d.comb += [
            write.en.eq(update.enable),
            write.addr.eq(update.address),
            write.data.eq(update.entries),
            # Inverting the sign adds 128 to the code. `lookup` is 1 or 2, so its top bit picks the slot.
            read.addr.eq(Cat(code[:7], ~code[7], requantization.lookup[1])),
        ]
        entries = split(register(m, read.data, name=f"looked_up_{index}"), 8)
        plain = delay(
            m, Mux(blank, requantization.blank, code).as_unsigned(), LOOKUP_CYCLES, name=f"plain_code_{index}"
        )
        return Mux(
            delay(m, requantization.lookup.any() & ~blank, LOOKUP_CYCLES, name=f"use_lookup_{index}"),
            select(table, entries),
            plain,
        )
