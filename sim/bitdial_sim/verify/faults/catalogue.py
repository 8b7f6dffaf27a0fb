"""The faults to inject. Each has an expression in the RTL, what replaces it, and the test that must fail."""

from typing import NamedTuple


class InjectedFault(NamedTuple):
    name: str
    module: str
    """The path of a module in `bitdial_hw`, in which the expression `right` must occur exactly once."""
    right: str
    wrong: str
    test: str


_WIDTHS, _KINDS = "core.one_upload_at_every_width", "core.each_kind_of_layer"
_WINDOW, _ILLEGAL = "control.the_ends_of_the_window", "control.illegal_instructions"
_STALLS, _WITHHELD = "dma.stalls_on_each_channel", "dma.withheld_write_responses"
_LENGTHS, _RESETS = "dma.lengths_and_offsets", "control.soft_resets"
_LIMITS, _LOOKUPS = "output.accumulators_at_their_limits", "output.lookups_and_blank_channels"
_WEIGHTS, _REGISTERS = "array.every_weight_at_every_width", "control.registers_and_the_interrupt"
_NORMS, _EXTREMES = "rows.norms_of_every_size_and_type", "rows.statistics_at_their_limits"
_GROUPS, _SOFTMAX = "rows.groups_across_rows_and_instructions", "rows.softmax_of_every_size_and_type"
_PRODUCTS, _TURNS = "rows.products_shifts_and_clamps", "rows.turns_and_planes"
_IN_PLACE, _BESIDE = "rows.the_longest_table_and_work_in_place", "control.rows_beside_other_queues"
_SETS = "output.tables_by_channel"
_FOLDS, _TAILS = "array.folded_planes", "core.short_runs_at_every_width"
_SWEEPS, _PARKED = "core.depthwise_sweeps", "core.parked_weights"
_INT16 = "output.int16_outputs_and_residuals"

# fmt: off
_TABLE = {
    "core/engine/cell": [
        ("lost-carry", "left + right + carry", "left + right", _WEIGHTS),
        ("digit-sign", "~digits[0::2]", "~digits[1::2]", _WEIGHTS),
    ],
    "core/engine/array": [
        ("swapped-difference", "a - b", "b - a", _WEIGHTS),
        ("unsigned-fold", "whole >> 1", "whole.as_unsigned() >> 1", _FOLDS),
        ("one-half-discards", "discards[2 * column // len(columns)]", "discards[0]", _FOLDS),
        ("window-sum-of-every-copy", "folding[0][0]", "0", _FOLDS),
        ("early-swap", "delay(m, signal, TERM_CYCLES + down, name=f'row_{down}_{name}')",
         "delay(m, signal, down + (name != 'swap'))",
         "array.back_to_back_swaps"),
    ],
    "core/engine/accumulators": [
        ("logical-halving", "stored >> 1", "stored.as_unsigned() >> 1", _WIDTHS),
        ("logical-quartering", "fetched >> 1", "fetched.as_unsigned() >> 1", _WIDTHS),
        ("short-step-of-four", "held >> 2", "held >> 1", _TAILS),
        ("misaligned-low-planes", "x >> 3", "x >> 2", _TAILS),
        ("signed-maximum", "less(stored[:8], addend[:8])",
         "stored[:8].as_signed() < addend[:8].as_signed()", _KINDS),
    ],
    "core/engine/earlier_taps": [
        ("stale-taps", "~self.used", "0", _SWEEPS),
        ("filter-moves-without-a-sample", "register(m, self.sample)", "1", _SWEEPS),
    ],
    "core/engine/plane_steps": [
        ("first-step-not-aligned", "lowest & -self._stride", "lowest", _TAILS),
        ("parked-plane-not-skipped", "self._first + 1 < compute.parked", "0", _PARKED),
    ],
    "core/engine/column_weights": [
        ("unused-tap-counts", "wanted & ~self.unweighted", "~self.unweighted", _SWEEPS),
        ("no-midpoint", "Const(1 << (LEVEL_BITS - 1)) >> weights.planes", "0", _WIDTHS),
        ("untruncated-depthwise", "Const(-(1 << LEVEL_BITS)) >> weights.planes", "-1", _WIDTHS),
        ("neighbours-weight-zero", "weights.index == column // len(entries)",
         "weights.index == column // len(entries) ^ 1", _WIDTHS),
    ],
    "core/engine/requantizer": [
        ("unsigned-product", "biased[16:].as_signed() * self.multiplier",
         "biased[16:] * self.multiplier", _LIMITS),
        ("lost-product-bit", "lower_product[:16]", "lower_product[:16] & ~1", "output.wide_values_saturate"),
        ("fraction-not-clamped", "Mux(too_low, 0, fraction)", "fraction", _INT16),
        ("rounds-down", "scaled + addend", "scaled + addend - 1", "output.ties_of_both_signs"),
        ("unsigned-residual", "self.residual * self.residual_multiplier",
         "self.residual.as_unsigned() * self.residual_multiplier", "output.residuals"),
        ("clamp-off-by-one", "less(self.high, rounded)", "less(self.high + 1, rounded)", "output.clamps"),
    ],
    "core/engine/output_stage": [
        ("neighbours-scale", "weights.index[:lane_bits] == lane // per_word",
         "weights.index[:lane_bits] == lane // per_word ^ (name == 'multiplier')", "output.clamps"),
        ("one-half-of-int16", "beats[AT['code']].quarter", "0", _INT16),
        ("one-lookup-table", "requantization.lookup[1]", "0", _LOOKUPS),
        ("table-a-beat-early", "select(table, entries)", "select(low_bits, entries)", _SETS),
        ("single-table-by-channel", "Mux(requantization.by_channel, low_bits, 0)", "low_bits", _SETS),
        ("blank-looked-up", "requantization.lookup.any() & ~blank", "requantization.lookup.any()", _LOOKUPS),
    ],
    "core/engine/scratchpad": [
        ("half-not-repeated", "Mux(fold.halves, quarter % 2, Const(quarter, 2))", "quarter", _TAILS),
        ("zero-padding", "self.fill.replicate(WORD_BYTES)", "0", _WIDTHS),
        ("bank-off-by-one", "bank < first", "bank <= first", _WIDTHS),
        ("bank-conflict", "(enables & access.bank).any()", "0", "control.transfers_beside_outputs"),
    ],
    "core/engine/pixel_walker": [
        ("no-lead-in-after-a-row", "Mux(row_ends, current.operation.lead, 0)", "0", _SWEEPS),
        ("pass-follows-too-closely", "~(busy & leading)", "1", _SWEEPS),
        ("one-row-too-many", "row < current.rows", "row <= current.rows", _WIDTHS),
        ("one-word-too-many", "word < until", "word <= until", _WIDTHS),
        ("one-output-too-many", "(word | i) < current.output_words",
         "(word | i) <= current.output_words", _WIDTHS),
    ],
    "core/engine/pass_sequencer": [
        ("odd-pair-of-planes", "Mux(fold.halves, beyond(2), beyond(1))", "0", _TAILS),
        ("quarter-after-a-whole-window", "next_pass.operation.fold.halves", "0", _TAILS),
        ("never-cleared", "starts_plane & first_plane & ~compute.resume", "0", _WIDTHS),
    ],
    "core/rows/sequencer": [
        ("one-position-too-few", "positions_from(end[:3]) << 1", "positions_from(end[:3])", _NORMS),
        ("group-ends-with-its-row", "fsm['GATHER'] & job.pools & to_gather", "0", _GROUPS),
        ("one-line-too-many", "lines_left != 1", "lines_left != 0", _TURNS),
        ("every-row-cut-short", "Mux(last_row, job.last_words, OCTET)", "job.last_words", _TURNS),
    ],
    "core/rows/unpacker": [
        ("statistic-not-awaited", "self.statistics.valid | ~needs_statistic", "1", _NORMS),
        ("results-overflow", "reserved < QUEUE_DEPTH - 1", "reserved < QUEUE_DEPTH + 8",
         "rows.results_wait_for_the_port"),
        ("padding-beats-the-maximum", "Mux(job.other_int16 & ~job.turns, 0, filler)", "filler", _SOFTMAX),
        ("unsigned-pair-maximum", "less(low.as_signed(), high.as_signed())", "less(low, high)", _SOFTMAX),
    ],
    "core/rows/lane": [
        ("rescale-rounds-down", "Cat(1, offset)", "Cat(0, offset)", _PRODUCTS),
        ("gain-overflow-unseen", "top.any() & ~top.all()", "0", _PRODUCTS),
        ("small-powers-wrap", "scaled[EXP_BITS + 3:].any()", "0", "rows.every_power_of_two"),
    ],
    "core/rows/mapper": [
        ("earlier-group-blanked", "~positions_from(job.skip)", "0", _GROUPS),
        ("shift-wraps", "wanted[5:].any()", "0", _EXTREMES),
        ("table-half-as-long", "position + 1", "(position + 1)[:-2]", _IN_PLACE),
    ],
    "core/rows/sums": [
        ("carry-lost-between-halves", "step[cut]", "0", _EXTREMES),
        ("resume-starts-again", "job.pools & job.resume", "0", _GROUPS),
    ],
    "core/rows/statistics": [
        ("half-count-in-the-variance", "Cat(0, job.count[1:])", "0", _EXTREMES),
        ("odd-exponent", "(pairs << 1) - ~top[-1]", "pairs << 1", _SOFTMAX),
    ],
    "core/rows/turner": [
        ("sign-plane-not-inverted", "code ^ 128", "code", _TURNS),
    ],
    "core/rows/writer": [
        ("done-before-the-writes", "open_rows == 0", "1", _IN_PLACE),
        ("one-plane-step", "Mux(odd, even_step, odd_step)", "even_step", _TURNS),
    ],
    "core/dma/prefetch": [
        ("parked-plane-fetched", "step == compute.parked", "step == 0", _PARKED),
        ("another-widths-table", "(compute.planes - 1)[:3]", "7", _WIDTHS),
    ],
    "core/control/instruction_queue": [
        ("wait-one-short", "self.progress[counter]", "self.progress[counter] + 1", _WITHHELD),
    ],
    "core/dma/bursts": [
        ("burst-across-4-kib", "run.words_less_one[:bits] <= room", "1", "dma.page_boundaries"),
        ("completes-at-first-burst", "run.last & ends_run", "run.last", _LENGTHS),
    ],
    "core/dma/axi": [
        ("dropped-address", "pin('valid') & ~pin('ready')", "0", _STALLS),
        ("window-off-by-one", "self.memory_window.words", "self.memory_window.words + 1", _WINDOW),
        ("window-checks-start-only", "self.i.payload.memory + self.i.payload.words_less_one",
         "self.i.payload.memory", _WINDOW),
        ("base-without-carry", "window.base[page:32] + offset[page:32]",
         "window.base[page:32] | offset[page:32]",
         _LENGTHS),
    ],
    "lib/shifter": [
        ("no-saturation", "(spills >> amount).any()", "0", _LIMITS),
    ],
    "lib/streams": [
        ("skid-drops-a-beat", "spare_full | self.i.valid", "self.i.valid", _STALLS),
        ("queue-overflows", "(written - fetched)[:len(written)] < self.depth - 1", "1", _WITHHELD),
    ],
    "core/dma/read_master": [
        ("read-error-ignored", "fires(beats) & beats.payload.failed", "0", "control.bus_errors"),
        ("idle-with-reads-in-flight", "bursts == 0", "1", _RESETS),
    ],
    "core/dma/write_master": [
        ("write-error-ignored", "answered & bus.bresp[1]", "0", "control.bus_errors"),
        ("idle-with-writes-in-flight", "in_flight == 0", "1", _RESETS),
        ("too-many-writes", "in_flight < BURSTS_IN_FLIGHT", "in_flight <= BURSTS_IN_FLIGHT", _WITHHELD),
        ("writes-on-after-refusal", "stopped | check.outside", "0", _WINDOW),
        ("no-flush-after-halt", "self.halt & self.idle", "0", _RESETS),
    ],
    "core/dma/scratchpad_port": [
        ("read-lost-to-a-load", "skid.i.ready & ~load.valid", "skid.i.ready", _STALLS),
        ("store-buffer-overflows", "reserved < capacity - UNCOUNTED_STEPS", "1", _WITHHELD),
        ("last-lookup-byte-lost", "Mux(of_set, len(rows) - 2, WORD_BYTES - 2)",
         "Mux(of_set, len(rows) - 2, WORD_BYTES - 3)", _WIDTHS),
        ("row-read-sent-to-a-store", "reading & ~skid.o.payload.row", "reading", _BESIDE),
        ("row-request-lost", "skid.i.ready & unused", "skid.i.ready", _BESIDE),
        ("set-loaded-as-a-table", "word.address[exact_log2(LOOKUP_SETS)]", "0", _WIDTHS),
    ],
    "core/control/dispatcher": [
        ("nine-planes", "planes <= max(WIDTHS)", "planes <= 9", _ILLEGAL),
        ("no-planes", "planes >= 1", "1", _ILLEGAL),
        ("neighbours-width", "select(layer, split(widths_word, 4))",
         "select(layer ^ 1, split(widths_word, 4))", _ILLEGAL),
    ],
    "core/control/controller": [
        ("done-before-the-queues", "unfinished == 0", "1", _WITHHELD),
        ("no-watchdog", "less(registers.watchdog, idle_cycles)", "0", "control.stalled_programs"),
        ("rows-look-stalled", "events.row_read", "0", _BESIDE),
        ("stale-error", "starting | abandoned", "abandoned", _ILLEGAL),
        ("interrupt-not-masked", "registers.interrupt_enable[0]", "1", _REGISTERS),
        ("trace-overflows", "records_waiting >= TRACE_DEPTH", "0", "control.stalled_programs"),
    ],
    "core/control/csr": [
        ("window-moves-in-mid-run", "writing & ~self.locked", "writing", _REGISTERS),
        ("dropped-response", "bus.bvalid & ~bus.bready", "0", _REGISTERS),
    ],
}
# fmt: on

FAULTS = {name: InjectedFault(name, module, *rest) for module, rows in _TABLE.items() for name, *rest in rows}
