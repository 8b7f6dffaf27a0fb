"""Rewrites the generator with every fault in it, and runs each one's test."""

import ast
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import bitdial_hw
from bitdial_sim.benches import BENCHES
from bitdial_sim.regression import build_bench, run_bench
from bitdial_sim.tools.verilator import run_tool
from bitdial_spec.config import FOLDING_ROWS, PRESETS
from bitdial_spec.errors import BitdialError

from . import switch
from .catalogue import FAULTS, InjectedFault

CONFIG = replace(PRESETS["tiny"], rows=FOLDING_ROWS, fold_planes=True, depthwise_taps=3, transformers=True)
"""The smallest core that has every option."""

_NUMBERS = {name: number for number, name in enumerate(FAULTS, 1)}
_GENERATOR = Path(bitdial_hw.__file__).parent

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Trial:
    fault: str
    test: str
    symptom: str | None
    """How the test failed, or None if it missed the fault."""


def inject(names: Sequence[str] = (), *, seed: int = 0) -> list[Trial]:
    """Tries the named faults, or all. Each one's test must first pass on the same build with no fault on."""
    if unknown := [name for name in names if name not in FAULTS]:
        raise BitdialError(f"there is no fault {unknown[0]!r}; the faults are {', '.join(FAULTS)}")
    faults = [FAULTS[name] for name in names or FAULTS]
    programs: dict[str, Path] = {}
    trials = {}
    for bench, design in BENCHES.items():
        tests = {
            fault.name: fault.test.partition(".")[2] for fault in faults if fault.test.startswith(f"{bench}.")
        }
        if not tests:
            continue
        if design not in programs:
            programs[design] = build_bench(design, _faulty_sources(design))
        for outcome in run_bench(bench, programs[design], CONFIG, tests=list(tests.values()), seed=seed):
            if outcome.failure:
                raise BitdialError(f"{bench}.{outcome.test} fails with no fault on: {outcome.failure}")
        for name, test in tests.items():
            chosen = [f"+{switch.PLUSARG}={_NUMBERS[name]}"]
            outcome = run_bench(bench, programs[design], CONFIG, tests=[test], seed=seed, arguments=chosen)[0]
            if outcome.test != test:
                raise BitdialError(f"{bench}.{test} did not run with the fault {name}: {outcome.failure}")
            logger.info("Fault %s: %s", name, "caught" if outcome.failure else "MISSED")
            symptom = outcome.failure and outcome.failure.partition("\n")[0]
            trials[name] = Trial(fault=name, test=FAULTS[name].test, symptom=symptom)
    return [trials[fault.name] for fault in faults]


def rewritten(module: str) -> str:
    """Returns the source of one of the RTL's modules, with a switch at each of its faults."""
    tree = ast.parse((_GENERATOR / f"{module}.py").read_bytes())
    places: dict[ast.AST, InjectedFault] = {}
    texts = {node: ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.expr)}
    for fault in (fault for fault in FAULTS.values() if fault.module == module):
        right = ast.unparse(ast.parse(fault.right))
        found = [node for node, text in texts.items() if text == right]
        if len(found) != 1:
            raise BitdialError(
                f"the fault {fault.name} needs {right} once in {module}.py, not {len(found)} times"
            )
        places[found[0]] = fault

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            if fault := places.get(node):
                call = f"switch({_NUMBERS[fault.name]}, ({ast.unparse(node)}), ({fault.wrong}))"
                return ast.parse(call, mode="eval").body
            return node

    return f"from {switch.__name__} import switch\n{ast.unparse(Rewriter().visit(tree))}\n"


def _faulty_sources(design: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="bitdial-build-") as folder:
        copy = shutil.copytree(
            _GENERATOR, Path(folder, _GENERATOR.name), ignore=shutil.ignore_patterns("*.pyc")
        )
        for module in {fault.module for fault in FAULTS.values()}:
            (copy / f"{module}.py").write_text(rewritten(module))
        script = f"import sys, {switch.__name__} as switch; switch.write_sources(*sys.argv[1:])"
        command = [sys.executable, "-c", script, design, json.dumps(CONFIG.hardware)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *map(os.path.abspath, sys.path)])}
        run_tool("Generating the faulty Verilog", command, folder=folder, environment=environment)
        return {
            name: text.encode()
            for name, text in json.loads(Path(folder, "sources.json").read_bytes()).items()
        }
