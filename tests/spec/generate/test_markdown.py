from pathlib import Path

import pytest

from bitdial_spec.generate.markdown import field_table, register_table
from bitdial_spec.isa import Compute, Row, RowLoops, Transfer, Turn
from bitdial_spec.packing import RowEntry, TableEntry

DOCS = Path(__file__).parents[3] / "docs"


def test_the_manual_has_the_register_map():
    assert register_table() in (DOCS / "registers.md").read_text()


@pytest.mark.parametrize("record", [Transfer, Compute, RowLoops, TableEntry, RowEntry])
def test_the_manual_has_each_layout(record):
    assert field_table(record) in (DOCS / "instructions.md").read_text()


@pytest.mark.parametrize("record", [Row, Turn])
def test_the_manual_has_the_fields_that_follow_the_row_loops(record):
    shared = len(field_table(RowLoops).splitlines())
    assert "\n".join(field_table(record).splitlines()[shared:]) in (DOCS / "instructions.md").read_text()
