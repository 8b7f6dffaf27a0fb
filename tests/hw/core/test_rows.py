"""The row unit's cycles, from the RTL's counter."""

from dataclasses import replace

import pytest

from bitdial_compiler.perf.row_cycles import row_work
from bitdial_spec.config import PRESETS
from bitdial_spec.isa import Operation, Row, Scope, Turn
from bitdial_spec.registers import Fault


def row(operation, channels, int16=0, **fields):
    sizes = {"channels": channels, "other_channels": channels, "source_int16": int16, "other_int16": int16}
    return Row(operation=operation, **sizes | fields)


@pytest.mark.parametrize("host", [{"config": replace(PRESETS["tiny"], transformers=True)}], indirect=True)
@pytest.mark.parametrize(
    ("instruction", "cycles"),
    [
        (row(Operation.NORM, 192, int16=1), 122),
        (row(Operation.EXP, 197), 81),
        (row(Operation.SCALE, 64, int16=1, other_channels=197, other_int16=0), 53),
        (row(Operation.PRODUCT, 192), 97),
        (row(Operation.NORM, 8), 28),
        (row(Operation.NORM, 64, int16=1, scope=Scope.GATHER), 18),
        (row(Operation.NORM, 2, skip=2, scope=Scope.APPLY), 5),
        (Turn(units=2), 32),
    ],
)
def test_a_row_takes_its_cycles(host, instruction, cycles):
    def measure(*rows):
        assert host.run(*(replace(instruction, inner=each) for each in rows)) == (Fault.NONE, 0)
        return host["CYCLES"]

    alone = measure(1)
    few, many = (measure(1, rows) - alone for rows in (20, 120))
    assert many - few == 100 * cycles
    assert row_work(replace(instruction, inner=120)).cycles == pytest.approx(many, rel=0.06)
