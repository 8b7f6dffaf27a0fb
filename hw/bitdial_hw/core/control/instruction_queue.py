"""Turns a stream of words back into whole instructions, and tells when their waits are over."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import less, register, state
from bitdial_hw.lib.streams import Queue, fires
from bitdial_spec.errors import BitdialError
from bitdial_spec.hardware import queue_words
from bitdial_spec.isa import Mode

from ..layouts import PROGRESS, WORD_BITS


class InstructionQueue(wiring.Component):
    """Queues instructions a word at a time, and holds the oldest in `head` until it is taken.

    `head` fills at one word a cycle at most. So a field in an early word is there some cycles before `head`
    is valid, and values derived from it can be registered at no cost in time.

    `released` has a bit for each of the instruction's waits, and `all_released` combines them. They can be
    trusted whenever `head` is valid. `transfers` names the queue that `wait_transfers` counts.
    """

    RELEASE_LATENCY = 2
    """The cycles from a change of `progress` to `all_released`."""

    def __init__(self, layout: data.StructLayout, words: int, *, transfers: str = "") -> None:
        waits = max(field.offset + field.width for name, field in layout if name.startswith("wait_"))
        if (words - self.RELEASE_LATENCY) * WORD_BITS < waits:
            raise BitdialError(
                f"an instruction's waits must end {self.RELEASE_LATENCY} words before it does, "
                f"but they end at bit {waits} of {words} words"
            )
        self.length = words
        names = (name.removeprefix("wait_") for name, _ in layout if name.startswith("wait_"))
        self.awaited = {name: transfers if name == "transfers" else name for name in names}
        super().__init__(
            {
                "words": In(stream.Signature(WORD_BITS)),
                "progress": In(PROGRESS),
                "head": Out(stream.Signature(layout)),
                "released": Out(data.StructLayout(dict.fromkeys(self.awaited, 1))),
                "all_released": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.queue = queue = Queue(WORD_BITS, queue_words(self.length))
        wiring.connect(m, wiring.flipped(self.words), queue.i)

        # This is one-hot: bit i says that word i comes next, and the top bit that the instruction is whole.
        filling = Signal(self.length + 1, init=1)
        words = [state(WORD_BITS, name=f"head_word_{index}") for index in range(self.length)]
        for word, fills in zip(words, filling, strict=False):
            with m.If(fills):
                m.d.sync += word.eq(queue.o.payload)
        m.d.comb += [
            self.head.payload.eq(Cat(words)),
            self.head.valid.eq(filling[-1]),
            queue.o.ready.eq(~filling[-1]),
        ]
        with m.If(fires(queue.o) | fires(self.head)):
            m.d.sync += filling.eq(filling.rotate_left(1))

        for name, counter in self.awaited.items():
            met = register(
                m, ~less(self.progress[counter], self.head.payload[f"wait_{name}"]), name=f"{name}_reached"
            )
            m.d.comb += self.released[name].eq(met)
        all_reached = register(m, self.released.as_value().all())
        m.d.comb += self.all_released.eq(all_reached)
        return m


def plane_steps(compute: data.View) -> Value:
    """Returns the number of planes, or of pairs of planes, that a tile is computed in."""
    conv = compute.mode == Mode.CONV
    steps = Mux(compute.paired, (compute.planes + 1) >> 1, compute.planes)
    return Mux(conv, steps, 1)[: len(compute.planes)]


def short_chunks(compute: data.View, step: Value) -> Value:
    """Returns how many of a run's short chunks have a pass at a plane, or pair, counted from the top."""
    return (compute.tail[1] & ~step[0]) + (compute.tail[0] & (step[:2] == 0))


def has_weights(compute: data.View) -> Value:
    """Returns whether the instruction's mode reads weights."""
    return (compute.mode == Mode.CONV) | (compute.mode == Mode.DEPTHWISE)
