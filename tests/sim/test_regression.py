"""The cocotb benches on `tiny`, and that `bitdial regress` cannot pass without them."""

import json
from dataclasses import replace
from types import ModuleType
from xml.etree import ElementTree

import pytest
from amaranth import Cat

from bitdial.cli import main
from bitdial_hw.core.engine import requantizer
from bitdial_sim import regression
from bitdial_sim.benches import BENCHES
from bitdial_spec.config import PRESETS

PASSING = '<testsuites><testsuite><testcase name="first"/></testsuite></testsuites>'
ENDLESS = """
from bitdial_sim.benches.bus import bus_test

@bus_test(cycles=300)
def endless(bus):
    while not bus.wait(70):
        pass

@bus_test(cycles=300)
def following(bus):
    assert bus.read_registers(0, 1) != [0]
"""


@pytest.fixture
def regress(capsys):
    """Runs the command, and gives its exit status, its figures and its messages."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["regress", "--config", "tiny", "--json", *map(str, arguments)])
        output, messages = capsys.readouterr()
        return exit.value.code, json.loads(output or "null"), messages

    return run


@pytest.mark.parametrize("bench", BENCHES)
def test_the_bench_passes(bench):
    outcomes = regression.run_regression(PRESETS["tiny"], [bench], seed=1)
    failures = [f"{outcome.test}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    assert not failures, "\n".join(failures)
    assert outcomes and all(outcome.cycles > 0 for outcome in outcomes)


def test_the_datapath_benches_pass_with_the_options():
    config = replace(PRESETS["tiny"], rows=64, fold_planes=True, transformers=True)
    outcomes = regression.run_regression(
        config, ["array.folded_planes", "output.int16_outputs_and_residuals"], seed=1
    )
    assert [outcome.failure for outcome in outcomes] == [None, None]


def test_the_row_unit_works_beside_the_other_queues():
    config = replace(PRESETS["tiny"], transformers=True)
    (outcome,) = regression.run_regression(config, ["control.rows_beside_other_queues"], seed=1)
    assert not outcome.failure and outcome.cycles > 5000


def test_a_seed_repeats_a_run_and_cocotb_settings_do_not_change_it(regress, monkeypatch):
    status, first, _ = regress("dma.page_boundaries", "--seed", 5)
    assert (status, first["passed"], first["failed"]) == (0, 1, 0)
    monkeypatch.setenv("COCOTB_TESTCASE", "pitches")
    again, other = (regress("dma.page_boundaries", "--seed", seed)[1] for seed in (5, 6))
    assert first["tests"][0]["cycles"] == again["tests"][0]["cycles"] != other["tests"][0]["cycles"]


def test_a_fault_in_the_design_fails_the_command(regress, monkeypatch, tmp_path):
    """The lanes lose the lowest bit of the scaled value, which only some tests can see."""
    shift = requantizer.shift_and_saturate
    monkeypatch.setattr(requantizer, "shift_and_saturate", lambda *a: Cat(0, shift(*a)[1:]).as_signed())
    junit, tests = tmp_path / "results.xml", ("output.clamps", "output.wide_values_saturate")
    status, figures, messages = regress(*tests, "--junit", junit, "--waves", "-o", tmp_path / "waves")
    assert (status, figures["passed"], figures["failed"]) == (1, 1, 1)
    assert "1 of 2 tests failed" in messages
    cases = {case.get("name"): case.find("failure") for case in ElementTree.parse(junit).iter("testcase")}
    assert cases["clamps"] is None
    assert "Mismatched elements" in cases["wide_values_saturate"].text
    assert " words " in (tmp_path / "waves" / "output.vcd").read_text()


def test_a_test_that_never_ends_meets_its_cycle_limit_and_the_next_one_runs(regress, monkeypatch, tmp_path):
    (tmp_path / "endless").mkdir()
    (tmp_path / "endless" / "dma.py").write_text(ENDLESS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(regression, "benches", ModuleType("endless"))
    monkeypatch.setattr(regression, "BENCH_SECONDS", 300)
    status, figures, _ = regress("dma")
    endless, following = figures["tests"]
    assert (status, endless["cycles"], following["failure"]) == (1, 300, None)
    assert "Timeout" in endless["failure"]


def test_a_failed_build_is_a_failure(regress, monkeypatch):
    monkeypatch.setattr(regression, "design_sources", lambda *_: {"broken.v": b"module"})
    status, figures, _ = regress("array")
    assert (status, figures["passed"], figures["tests"][0]["test"]) == (1, 0, "build")
    assert "syntax error" in figures["tests"][0]["failure"]


@pytest.mark.parametrize(
    ("results", "then", "message"),
    [
        ("", "echo last words; kill -KILL $$", "signal 9 (Killed)\nlast words"),
        (PASSING, "exit 3", "status 3"),
        (PASSING, "exec sleep 30", "did not finish"),
        ("<testsuites/>", "", "no test ran"),
        (PASSING[:40], "", "no test ran"),
        (PASSING.replace("/>", "><skipped/></testcase>"), "", "skipped"),
    ],
    ids=["crash", "crash after passing", "hang", "no tests", "half the results", "skipped"],
)
def test_a_simulator_that_shows_nothing_is_a_failure(regress, monkeypatch, tmp_path, results, then, message):
    program = tmp_path / "simulator"
    program.write_text(f"#!/bin/sh\necho '{results}' > \"$COCOTB_RESULTS_FILE\"\n{then}\n")
    program.chmod(0o755)
    monkeypatch.setattr(regression, "design_sources", lambda *_: {})
    monkeypatch.setattr(regression, "build_bench", lambda *_, **__: program)
    if "sleep" in then:
        monkeypatch.setattr(regression, "BENCH_SECONDS", 0.2)
    status, figures, _ = regress("array")
    assert status == 1
    assert message in figures["tests"][-1]["failure"]


def test_a_misspelt_test_is_a_failure_even_if_the_rest_pass(regress):
    status, figures, _ = regress("dma.page_boundaries", "dma.page")
    assert (status, figures["passed"]) == (1, 1)
    assert "no test named 'page'" in figures["tests"][-1]["failure"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["arrays"], "the benches are array, output"), (["--junit", "no/such/folder.xml"], "folder is missing")],
)
def test_wrong_arguments_are_refused_before_any_work(regress, arguments, message):
    status, figures, messages = regress(*arguments)
    assert (status, figures) == (1, None)
    assert message in messages
