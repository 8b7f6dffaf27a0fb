"""The files that `bitdial verilog` writes."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import bitdial_hw
from bitdial_hw.export.verilog import TIMESCALE, TOP, core_verilog, write_core
from bitdial_hw.system.board import find_board
from bitdial_hw.system.top import board_verilog
from bitdial_sim.tools.design import core_sources
from bitdial_sim.tools.toolchain import require_toolchain
from bitdial_spec.config import PRESETS
from bitdial_spec.errors import BitdialError
from bitdial_spec.registers import REGISTERS

CONFIG = PRESETS["tiny"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("verilog") / "not made yet"
    assert sorted(write_core(CONFIG, path)) == sorted(path.iterdir())
    return path


def test_another_process_in_another_folder_gives_the_same_bytes(folder):
    """That process's Verilog is also what the benches run."""
    for name, content in core_sources(CONFIG, fast_cells=False).items():
        assert (folder / name).read_bytes() == content, name


def test_no_file_holds_a_path(folder):
    for path in folder.iterdir():
        text = path.read_text()
        for trace in ".py", str(Path(bitdial_hw.__file__).parent), sys.prefix, str(folder):
            assert trace not in text, path.name


@pytest.mark.parametrize("preset", ["tiny", "reference", "ulx3s-25f"])
def test_it_is_lint_clean_with_its_waivers(tmp_path, preset):
    write_core(PRESETS[preset], tmp_path)
    files = re.findall(r"- (\S+): {file_type", (tmp_path / f"{TOP}.core").read_text())
    toolchain = require_toolchain()
    command = [toolchain.verilator, "--lint-only", "--top-module", TOP, *files]
    lint = subprocess.run(
        command, cwd=tmp_path, env=toolchain.environment(), capture_output=True, text=True, timeout=600
    )
    assert (lint.returncode, lint.stderr) == (0, "")


def test_ports_have_conventional_names(folder):
    header = re.search(rf"^module {TOP}\((.*?)\);", (folder / f"{TOP}.v").read_text(), re.M | re.S)
    ports = set(re.findall(r"\w+", header[1]))
    buses = {port for port in ports if re.fullmatch(r"[ms]_axi_(aw|w|b|ar|r)[a-z]+", port)}
    assert ports - buses == {"aclk", "aresetn", "irq"}
    assert {"m_axi_araddr", "m_axi_wstrb", "s_axi_awvalid", "s_axi_rdata"} <= buses


def declared(text, kind):
    return re.findall(rf"^  (?:{kind}) (?:signed )?(?:\[\S+\] )?(\S+?) ?[ ;]", text, re.M)


@pytest.mark.parametrize("design", ["core", "simulated core", "board"])
def test_no_register_port_or_module_is_anonymous(design):
    """The board has the ECP5's cells and four lanes, so the three designs cover every form of the core."""
    if design == "board":
        text = board_verilog(find_board("ulx3s-25f"))
    else:
        text = core_verilog(replace(CONFIG, transformers=True), fast_cells=design != "core")
    # Yosys adds one constant `reg` to a module, which only starts its `always @*` blocks in simulation.
    registers = [name for name in declared(text, "reg") if not name.startswith(r"\$auto$verilog_backend")]
    ports, modules = declared(text, "input|output|inout"), re.findall(r"^module (\S+?) ?\(", text, re.M)
    assert len(registers) > 1000 and len(ports) > 500 and len(modules) > 40
    assert [name for name in (*registers, *ports, *modules) if re.search(r"\$|^_\d", name)] == []


def test_names_are_those_of_the_source(folder):
    text = (folder / f"{TOP}.v").read_text()

    def module(path):
        return re.search(rf"^module \\{TOP}\.core\.{path} .*?^endmodule", text, re.M | re.S)[0]

    lane = module("engine.output_stage.lane_0")
    assert {"total", "bias", "low", "high"} <= set(declared(lane, "input"))
    assert {"biased", "product", "shifted_by_16", "too_high"} <= set(declared(lane, "reg"))
    accumulators = set(declared(module("engine.accumulators"), "reg"))
    assert {"pixel_d1", "pixel_d5", "total_15", "total_15_next", "column_15_q0"} <= accumulators


def test_every_verilog_file_has_a_timescale(tmp_path):
    paths = [path for path in write_core(PRESETS["ulx3s-25f"], tmp_path) if path.suffix == ".v"]
    assert len(paths) == 2
    for path in paths:
        assert TIMESCALE in path.read_text().partition("\nmodule ")[0] + "\n", path.name


def test_the_register_map_lists_every_register(folder):
    text = (folder / "bitdial_registers.md").read_text()
    for register in REGISTERS.values():
        assert f"| {register.offset:#05x} | {register.name} |" in text


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(BitdialError, match="taken"):
        write_core(CONFIG, tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "mine"
