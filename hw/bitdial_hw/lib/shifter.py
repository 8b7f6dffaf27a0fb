"""A pipelined right shift that saturates."""

from amaranth import Cat, Const, Module, Mux, Value, signed
from amaranth.utils import exact_log2

from .pipeline import delay, register, split, wire


def shift_and_saturate(m: Module, value: Value, shift: Value, bits: int) -> Value:
    """Returns `value >> shift`, saturated to `bits` signed bits, three cycles later. `shift` has 5 or 6 bits.

    Each step takes two bits of the shift, and keeps only the bits that can still reach the result. It notes
    an overflow if a bit that it drops from the top differs from the sign.
    """
    overflow = Const(0)
    negative = value[-1]
    for cycle, unit in enumerate((16, 4, 1)):
        amount = delay(m, shift[exact_log2(unit) :][:2], cycle, name=f"shift_by_{unit}")
        keep = bits + unit - 1
        top = value[keep - 1 :]
        significant = wire(m, Mux(negative, ~top, top), name=f"significant_{unit}")
        spills = Cat(chunk.any() for chunk in split(significant, unit)[:3])
        overflow = register(m, overflow | (spills >> amount).any(), name=f"overflow_by_{unit}")
        value = register(
            m, value >> Cat(Const(0, exact_log2(unit)), amount), signed(keep), name=f"shifted_by_{unit}"
        )
        negative = register(m, negative, name=f"negative_d{cycle + 1}")
    sign_bit = 1 << (bits - 1)
    limit = Mux(negative, sign_bit, sign_bit - 1)
    return Mux(overflow, limit, value.as_unsigned()).as_signed()
