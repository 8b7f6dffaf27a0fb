"""The pass sequencer's loop over a tile's planes."""

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.utils import exact_log2

from bitdial_hw.lib.pipeline import register, state
from bitdial_spec.config import Config

from ..control.instruction_queue import plane_steps, short_chunks


class PlaneSteps:
    """Says how many steps a tile takes, from its lowest plane up, and what each of them covers.

    A step is a plane, or a pair of planes, with the chunks that have a pass at it. If a run has only short
    chunks, the steps without any are left out. Every value is registered, and has settled within three cycles
    of a step: sooner than the next pass's weights can have been sent.
    """

    def __init__(self, m: Module, compute: data.View, config: Config) -> None:
        self._m, self._compute, self._config = m, compute, config
        rounding = Mux(compute.tail.any(), 0, config.banks - 1)
        self.whole = register(m, (compute.run + rounding)[exact_log2(config.banks) :], name="whole_chunks")
        """The number of whole chunks in a run."""
        only_short = compute.tail.any() & (compute.run < config.banks)
        self._stride = register(m, Mux(only_short, Mux(compute.tail[1], 2, 4), 1), name="step_stride")
        self.planes = register(m, self._stride << compute.paired, name="planes_per_step")
        """The distance from one step to the next, in planes: 1, 2, 4 or 8."""
        lowest = register(m, plane_steps(compute) - 1, 3, name="lowest_step")
        self._first = register(m, lowest & -self._stride, 3, name="first_step")
        steps = Mux(self._stride[2], lowest >> 2, Mux(self._stride[1], lowest >> 1, lowest)) + 1
        self.count = register(m, steps, name="step_count")
        self.chunks = Signal.like(self.whole, name="chunks")
        """The chunks of this step, or in its last pass those of the next."""
        self.planes_left = state(4, name="planes_left")
        """The number of planes in use, from this step's most significant one down."""
        self.parked = state(1, name="step_is_parked")
        self.skips_parked = register(m, self._first + 1 < compute.parked, name="skips_parked_step")
        """Whether a tile's lower parked step is beyond the bit width."""

    def follow(self, restart: Value, advance: Value, ends_step: Value, ends_tile: Value) -> None:
        """Moves on with the sequencer's loops. `ends_step` says that this is a step's last pass."""
        m, compute = self._m, self._compute
        step = state(3, name="plane_step")
        following = register(m, Mux(restart | ends_tile, self._first, step - self._stride), 3)
        chunks = state(len(self.whole), name="step_chunks")
        following_chunks = register(m, self.whole + short_chunks(compute, following), len(chunks))
        with m.If(restart | (advance & ends_step)):
            m.d.sync += [
                step.eq(following),
                chunks.eq(following_chunks),
                self.parked.eq(following < compute.parked),
            ]
        m.d.comb += self.chunks.eq(
            Mux(restart | ends_step, following_chunks, chunks) if self._config.fold_planes else self.whole
        )
        m.d.sync += self.planes_left.eq(compute.planes - (step << compute.paired))
