"""The Verilog that the benches run on."""

import itertools
from collections.abc import Iterator, Mapping

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import wiring

from bitdial_hw.core.engine.array import Array
from bitdial_hw.core.engine.cell import WordCell, cell_form
from bitdial_hw.core.engine.output_stage import OutputStage
from bitdial_hw.core.rows.top import RowUnit
from bitdial_hw.export.verilog import LINT_WAIVERS, convert, primitive_models
from bitdial_spec.config import Config

from ..tools.design import core_sources

FAST = "fast_"
"""The outputs of the array that is made of `WordCell` have this prefix."""

ROWS_CONFIG = Config(scratchpad_kib=32)
"""The row unit is the same in every core but for the width of its addresses, so its bench has one size."""


def top_module(design: str) -> str:
    return f"bitdial_{design}"


def design_sources(design: str, config: Config) -> dict[str, bytes]:
    """Returns a design's lint waivers and Verilog by file name. The core's are what `bitdial
    verilog` writes.
    """
    if design == "core":
        return core_sources(config, fast_cells=False)
    if design == "array":
        shipped = cell_form(config, fast=False)
        units = {"": Array(config, cell=shipped), FAST: Array(config, cell=WordCell)}
    elif design == "rows":
        units = {"": RowUnit(ROWS_CONFIG, fast=False)}
    else:
        units = {"": OutputStage(config)}
    top = top_module(design)
    files = {f"{top}.vlt": LINT_WAIVERS, f"{top}.v": _side_by_side(top, units), **primitive_models(config)}
    return {name: text.encode() for name, text in files.items()}


def _side_by_side(top: str, units: Mapping[str, wiring.Component]) -> str:
    """Returns a module with several units, which share their inputs.

    Each unit's outputs get its key as a prefix. An array of ports becomes one wide port.
    """
    m = Module()
    ports: dict[str, Signal] = {}
    for prefix, unit in units.items():
        m.submodules[f"{prefix}unit"] = unit
        for name, member, inner in _ports(unit):
            is_output = member.flow == wiring.Out
            name = prefix + name if is_output else name
            port = ports.setdefault(name, Signal(len(inner), name=name))
            m.d.comb += port.eq(inner) if is_output else inner.eq(port)
    return convert(m, top, list(ports.values()))


def _ports(unit: wiring.Component) -> Iterator[tuple[str, wiring.Member, Value]]:
    """Yields a unit's ports. The name of one that is inside an interface is its path, joined by `_`."""
    named = itertools.groupby(
        unit.signature.flatten(unit), lambda port: "_".join(part for part in port[0] if isinstance(part, str))
    )
    for name, group in named:
        _, members, values = zip(*group, strict=True)
        yield name, members[0], Cat(values)
