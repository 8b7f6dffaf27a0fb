import random

import pytest

from bitdial_spec.errors import BitdialError
from bitdial_spec.fields import bit_fields, pack, unpack
from bitdial_spec.isa import Compute, Row, Transfer, Turn, encode
from bitdial_spec.packing import RowEntry, TableEntry

RECORDS = [Transfer, Compute, Row, Turn, TableEntry, RowEntry]


@pytest.mark.parametrize("record", RECORDS)
def test_any_values_survive_packing(record):
    rng = random.Random(1)
    for _ in range(50):
        values = {
            name: rng.choice([field.values[0], field.values[-1], rng.choice(field.values)])
            for name, field in bit_fields(record).items()
        }
        assert unpack(record, pack(record(**values))) == record(**values)


@pytest.mark.parametrize("record", RECORDS)
def test_a_value_past_either_end_is_refused_by_name(record):
    for name, field in bit_fields(record).items():
        for value in field.values[0] - 1, field.values[-1] + 1:
            with pytest.raises(BitdialError, match=f"^{name} needs {value},"):
                pack(record(**{name: value}))


@pytest.mark.parametrize(("record", "size"), [(Transfer, 32), (Compute, 88), (Row, 64), (Turn, 64)])
def test_full_instructions_fit_their_words(record, size):
    full = {name: -1 if field.signed else field.values[-1] for name, field in bit_fields(record).items()}
    assert len(encode(record(**full))) == size


def test_the_weight_fetcher_sees_its_fields():
    assert Compute.FETCH_WORDS == 4
    last = bit_fields(Compute)["tile_words"]
    assert last.offset + last.bits <= 64 * Compute.FETCH_WORDS
