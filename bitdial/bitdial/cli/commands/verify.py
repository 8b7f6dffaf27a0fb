import itertools
from dataclasses import asdict
from pathlib import Path

import click

from ..options import PATH, parse_bits_list
from ..output import Report, reports, table

LEAST_COVERAGE = 0.95

seed_option = click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of all stimulus.")
tiny_option = click.option("--config", metavar="NAME", default="tiny", help="A preset's name or a TOML file.")


@click.group("verify")
def command() -> None:
    """Run one of the core's longer checks."""


@command.command()
@click.option("--config", metavar="NAME", help="A preset's name or a TOML file.  [default: six of them]")
@click.option("--cases", type=click.IntRange(1), default=2000, metavar="N", help="In all.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The first case's.")
@reports
def soak(config: str | None, cases: int, seed: int) -> Report:
    """Run random layers and graphs against the golden model."""
    from bitdial_sim.verify.soak import CONFIGS, soak
    from bitdial_spec.config import resolve_config

    results = soak(
        {config: CONFIGS.get(config) or resolve_config(config)} if config else CONFIGS, cases, seed=seed
    )
    failures = [
        f"--config {result.config} --cases 1 --seed {case}: {failure}"
        for result in results
        for case, failure in result.failures.items()
    ]
    rows = [(r.config, r.cases, r.layers, r.elements, r.cycles, len(r.failures)) for r in results]
    lines = table(["configuration", "cases", "layers", "elements", "cycles", "failed"], rows)
    return _report({"results": list(map(asdict, results))}, lines, failures)


@command.command()
@tiny_option
@seed_option
@reports
def coverage(config: str, seed: int) -> Report:
    """Measure the benches' line coverage of the core."""
    from bitdial_sim.verify.coverage import measure_coverage
    from bitdial_spec.config import resolve_config

    found = measure_coverage(resolve_config(config), seed=seed)
    lines = table(
        ["module", "line", "never ran", "text"], [(g.module, g.line, g.branch, g.text) for g in found.gaps]
    )
    lines.append(
        f"{found.line_share:.1%} of {found.lines:,} lines, {found.point_share:.1%} of {found.points:,} points"
    )
    failures = [f"{o.bench}.{o.test}: {o.failure}" for o in found.outcomes if o.failure]
    if found.line_share < LEAST_COVERAGE:
        failures.append(f"coverage is below {LEAST_COVERAGE:.0%}")
    return _report({**asdict(found), "line_share": found.line_share}, lines, failures)


@command.command()
@click.argument("names", metavar="[FAULT]...", nargs=-1)
@seed_option
@reports
def faults(names: tuple[str, ...], seed: int) -> Report:
    """Inject faults into a small core, each of which a bench must catch."""
    from bitdial_sim.verify.faults.trials import inject

    trials = inject(names, seed=seed)
    lines = table(
        ["fault", "test", "symptom"], [(t.fault, t.test, (t.symptom or "MISSED")[:60]) for t in trials]
    )
    missed = [f"{trial.test} missed {trial.fault}" for trial in trials if not trial.symptom]
    lines.append(f"{len(trials) - len(missed)} of {len(trials)} caught")
    return _report({"trials": list(map(asdict, trials))}, lines, missed)


@command.command()
@click.argument("names", metavar="[PROOF]...", nargs=-1)
@click.option("-o", "--output", type=PATH, default="waves", metavar="DIR", help="For counterexamples.")
@reports
def proofs(names: tuple[str, ...], output: Path) -> Report:
    """Prove the array's arithmetic and the AXI rules."""
    from bitdial_sim.verify.proofs import prove

    verdicts = prove(names, traces=output)
    rows = [
        (v.proof, "FAILED" if v.failure else "proved", v.cycles or "any", round(v.seconds)) for v in verdicts
    ]
    failures = [f"{verdict.proof}: {verdict.failure}" for verdict in verdicts if verdict.failure]
    lines = table(["proof", "result", "cycles", "CPU seconds"], rows)
    return _report({"proofs": list(map(asdict, verdicts))}, lines, failures)


@command.command()
@tiny_option
@seed_option
@reports
def netlist(config: str, seed: int) -> Report:
    """Run a small network on the synthesized ECP5 netlist."""
    from bitdial_sim.verify.netlist import check_netlist
    from bitdial_spec.config import resolve_config

    run = check_netlist(resolve_config(config), seed=seed)
    lines = table(["cell", "count"], run.cells.items())
    lines.append(f"{run.elements:,} elements compared in {run.cycles:,} cycles")
    return _report(asdict(run), lines, run.failures)


@command.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.argument("model_file", metavar="[MODEL]", type=PATH, required=False)
@click.argument("inputs", nargs=-1)
@click.option("--bits", default="8,4", help="The bit widths or profiles to run.")
@click.option("--limit", type=click.IntRange(1), default=2, metavar="N", help="The samples to run.")
@seed_option
@reports
def bitstream(
    directory: Path, model_file: Path | None, inputs: tuple[str, ...], bits: str, limit: int, seed: int
) -> Report:
    """Run a model on the netlist that is recovered from a build's .bit file.

    Without a MODEL it runs a small network that uses every part of the core. Without INPUTS, they are random.
    """
    import numpy as np

    from bitdial import load
    from bitdial.data.samples import Samples
    from bitdial.evaluate.bits import check_bits, describe_bits
    from bitdial.evaluate.compare import compare
    from bitdial_sim.stimulus import random_inputs
    from bitdial_sim.verify.bitstream import open_bitstream
    from bitdial_sim.verify.netlist import every_mode_network
    from bitdial_spec.host import decode_outputs, encode_inputs
    from bitdial_spec.model.classifier import class_count

    # The user's files are read first, because building the simulator takes minutes.
    given = load(model_file) if model_file else None
    widths = [check_bits(given, each) if given else each for each in parse_bits_list(bits)]
    batches = []
    if given and inputs:
        samples = Samples(inputs, given.boundary.arguments, given.boundary.images, limit)
        batches = [encode_inputs(given, batch) for batch in samples]

    rows, failures = [], []
    with open_bitstream(directory, seed=seed) as device:
        model = given or every_mode_network(device.config, seed)
        net = device.load(model, force=True)  # Equality with golden shows at any width.
        for width, codes in itertools.product(widths, batches or [random_inputs(model, seed, limit)]):
            outputs = net.run_codes(codes, width)
            stats, difference = net.stats, compare(device, model, codes, width, outputs)
            failures += [f"at {describe_bits(width)}, {difference}"] if difference else []
            classes = None
            if count := class_count(model.boundary):
                classes = np.reshape(decode_outputs(model, outputs), (-1, count)).argmax(1).tolist()
            rows.append((describe_bits(width), stats.samples, stats.cycles, classes, not difference))
    headings = ["bits", "samples", "cycles", "top_classes", "equals_golden"]
    runs = [dict(zip(headings, row, strict=True)) for row in rows]
    return _report({"runs": runs}, table([name.replace("_", " ") for name in headings], rows), failures)


def _report(figures: dict[str, object], lines: list[str], failures: list[str]) -> Report:
    details = [line for failure in failures for line in failure.splitlines()]
    return Report(figures, [*lines, *details], f"checks that failed: {len(failures)}" if failures else None)
