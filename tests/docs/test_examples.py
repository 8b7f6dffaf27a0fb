"""Runs each page's examples in order, as a reader would."""

import argparse
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import click
import pytest

from bitdial.cli import group, main
from bitdial.energy.costs import resolve_costs
from bitdial_hw.system.board import find_board
from bitdial_spec.config import resolve_config
from support.availability import unavailable
from support.manual import PAGES, ROOT, blocks, prose

SLOW = {"build", "demo", "regress", "verify", "virtual"}
"""Commands that take minutes or never end. They only go through their parser, and have their own tests."""
CHECKED = {"python", "sh", "c", "toml"}
NOT_RUN = {"text", "dts"}

pytestmark = pytest.mark.filterwarnings("ignore::bitdial.BitdialWarning")


def languages(page):
    return [language for language, _ in blocks(page)]


def in_the_text(pattern):
    """Returns the distinct commands of this form that the manual quotes outside its code blocks."""
    lines = {line for page in PAGES for line in re.findall(f"`({pattern}[^`]*)`", prose(page))}
    assert lines, pattern
    return sorted(lines)


def test_every_block_names_a_known_language():
    found = {language for page in PAGES for language in languages(page)}
    assert CHECKED <= found <= CHECKED | NOT_RUN


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CHECKED.intersection(languages(page))], ids=lambda page: page.name
)
def test_the_examples_work(page, provide, names):
    examples = blocks(page)
    for language, code in examples:  # Files first, since a command may come before the text that it reads.
        if language == "c":
            assert not Path("main.c").exists(), "only one C block of a page would be compiled"
            assert re.search(r"^cc .*main\.c", page.read_text(), re.MULTILINE), "nothing compiles the C block"
            Path("main.c").write_text(code)
        elif language == "toml":
            Path("example.toml").write_text(code)
            (resolve_costs if page.name == "report.md" else resolve_config)("example.toml")
    for language, code in examples:
        if language == "python":
            run_python(code, page, provide, names)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if words := shlex.split(line, comments=True):
                    run_command(words, provide)


@pytest.mark.parametrize("line", in_the_text("bitdial [a-z]"))
def test_commands_in_the_text_have_the_options_named(line):
    words = line.split()[1:]
    command, _ = find_command(words)
    known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    assert {word for word in words if word.startswith("-")} <= known | {"--help"}


@pytest.mark.parametrize("line", in_the_text("python bench/"))
def test_scripts_in_the_text_accept_their_arguments(line, provide):
    run_command(re.sub(r"\bPART\b", "xc7a35t", line).split(), provide)


def run_python(code, page, provide, names):
    for name in re.findall(r'"([^"\s]+\.(?:onnx|tflite|pt2|bitdial|npy|npz|jpg|png))"', code):
        provide(name)
    exec(compile(code, page, "exec"), names)


def run_command(words, provide):
    match words:
        case ["bitdial", *arguments]:
            run_bitdial(arguments, provide)
        case ["python", *script]:
            for word in script[1:]:
                provide(word)
            parse_script(script)
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True, timeout=300)
        case ["pip", "install", *arguments]:
            parse_pip_install(arguments)
        case ["pytest", *arguments]:
            assert all((ROOT / word.partition("::")[0]).exists() for word in arguments if "/" in word)
        case ["torchrun", *arguments]:
            from torch.distributed.run import parse_args

            launch = parse_args(arguments)
            assert launch.module and launch.training_script == "bitdial"
            parse_bitdial(launch.training_script_args)
        case ["cc", *_]:
            if not shutil.which("cc"):
                unavailable("needs a C compiler, cc, on PATH")
            subprocess.run([*words, "-Wall", "-Werror"], check=True, timeout=300)
        case _:
            pytest.fail(f"no way to check {shlex.join(words)}")


def parse_pip_install(arguments):
    """Checks the options with pip's own parser, and the extras against pyproject.toml. Installs nothing."""
    # pip rejects an unknown option before it reaches the final --help.
    pip = [sys.executable, "-m", "pip", "install", *arguments, "--help"]
    subprocess.run(pip, check=True, stdout=subprocess.DEVNULL, timeout=300)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for named in re.findall(r"\.\[(.*?)\]", " ".join(arguments)):
        assert set(named.split(",")) <= set(extras)


def run_bitdial(arguments, provide):
    """Parses a command, and also runs it unless it is slow or needs a board."""
    options = parse_bitdial(arguments)
    if arguments[0] in SLOW or any(word.startswith("/dev/") for word in arguments):
        return
    for word in arguments:
        if word != str(options.get("output")):
            provide(word)
        if word.endswith(".toml"):
            shutil.copy("example.toml", word)
    smaller = ["--config", "tiny"] if arguments[0] == "verilog" else []
    with pytest.raises(SystemExit) as stopped:
        main([*arguments, *smaller])
    assert stopped.value.code == 0, arguments


def find_command(words):
    """Returns the subcommand that the first words name, and the remaining words."""
    command, words = group, list(words)
    while isinstance(command, click.Group) and words:
        command = command.get_command(click.Context(command), words.pop(0))
        assert command
    return command, words


def parse_bitdial(arguments):
    command, rest = find_command(arguments)
    options = command.make_context(command.name, rest).params
    if options.get("board_name"):
        find_board(options["board_name"])
    if options.get("config") and not options["config"].endswith(".toml"):
        resolve_config(options["config"])
    return options


class Parsed(Exception):
    """Stops a script after its parser has run."""


def parse_script(words):
    """Starts a script of the repository, and stops it once it has accepted its arguments."""
    path, parse = ROOT / words[0], argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise Parsed

    for folder in "DATA", "MODELS":
        Path(folder).mkdir(exist_ok=True)
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(click.Command, "invoke", side_effect=Parsed),
        pytest.raises(Parsed),
    ):
        runpy.run_path(str(path), run_name="__main__")
