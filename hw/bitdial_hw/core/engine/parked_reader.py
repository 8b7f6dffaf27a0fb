"""Reads the weights that the program has parked in the scratchpad."""

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitdial_hw.lib.pipeline import state
from bitdial_hw.lib.streams import Skid, fires
from bitdial_spec.config import WORD_BYTES, Config

from ..layouts import Layouts


class ParkedReader(wiring.Component):
    """Asks for one block of words each time that `wanted` rises, from consecutive scratchpad addresses.

    It asks only while `allowed` is high. `restart` goes to the address `first`, and `skip`
    passes over `skipped` words.
    """

    def __init__(self, config: Config) -> None:
        self.words, address = config.block_bytes // WORD_BYTES, Layouts(config).address
        super().__init__(
            {
                "restart": In(1),
                "first": In(address),
                "skip": In(1),
                "skipped": In(address),
                "wanted": In(1),
                "allowed": In(1),
                "addresses": Out(stream.Signature(address)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.skid = skid = Skid(len(self.first))
        wiring.connect(m, skid.o, wiring.flipped(self.addresses))
        address = state(len(self.first))
        # A block's size is a power of two, so the top bit says that all of it has been asked for.
        asked = Signal(range(self.words + 1))
        m.d.comb += [skid.i.valid.eq(self.wanted & self.allowed & ~asked[-1]), skid.i.payload.eq(address)]
        m.d.sync += asked.eq(Mux(self.wanted, asked + fires(skid.i), 0))
        with m.If(self.restart):
            m.d.sync += address.eq(self.first)
        with m.Elif(self.skip | fires(skid.i)):
            m.d.sync += address.eq(address + Mux(self.skip, self.skipped, 1))
        return m
