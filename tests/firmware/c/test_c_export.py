"""The files that `bitdial compile -o` writes, as C compilers see them."""

import json
import shutil
import subprocess

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from bitdial.cli.commands.compile import command
from bitdial_compiler import compile_model
from bitdial_driver.c_export import C_FOLDER, driver_files, model_files
from bitdial_sim.stimulus import Sketch
from bitdial_spec.config import PRESETS
from bitdial_spec.folders import write_folder
from bitdial_spec.model import modelfile
from bitdial_spec.model.boundary import Result, Step
from support.availability import unavailable
from support.c_models import channels_first, classifier, measured, text_encoder

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wcast-qual", "-Werror"]
TARGETS = {
    "rv32imc": ["--target=riscv32-unknown-elf", "-march=rv32imc"],
    "cortex-m0": ["--target=arm-none-eabi", "-mcpu=cortex-m0"],
    "cortex-m4": ["--target=arm-none-eabi", "-mcpu=cortex-m4", "-mfloat-abi=hard"],
}
AWKWARD = ['"; int x = (', "*/ #error /*", "a\\", "line\nbreak\r", "??/", "слой 1", "\x017", "%s", ""]


def run(folder, *words):
    if not shutil.which(words[0]):
        unavailable(f"needs {words[0]} on PATH")
    return subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=300).stdout


def export(folder, model, name="net"):
    write_folder(folder, driver_files() | model_files(model, compile_model(model, PRESETS["tiny"]), name))


def printed(folder, body, *sources):
    """What a C program prints, split at NUL."""
    opening = '#include <stdio.h>\n#include "bitdial.h"\n#include "net_image.h"\n'
    show = '#define SHOW(format, value) printf(format "%c", value, 0)\n'
    (folder / "main.c").write_text(f"{opening}{show}int main(void) {{ {body} return 0; }}\n")
    run(folder, "gcc", *STRICT, "main.c", *sources, "-o", "main")
    return run(folder, folder / "main").decode().split("\0")[:-1]


@pytest.mark.parametrize("target", TARGETS)
def test_the_driver_builds_bare_without_warnings_within_its_size(tmp_path, target):
    export(tmp_path, classifier())
    compiler = ["clang", *TARGETS[target], "-ffreestanding", "-nostdlibinc", "-Os", "-I."]
    run(tmp_path, *compiler, *STRICT, "-Wcast-align", "-c", "bitdial.c", C_FOLDER / "example.c")
    run(tmp_path, *compiler, "-Werror", "-c", "net_image.S")
    lines = [line.split() for line in run(tmp_path, "size", "-A", "bitdial.o").decode().splitlines()]
    sizes = {words[0]: int(words[1]) for words in lines if words and words[0].startswith(".")}
    assert 0 < sizes[".text"] < (5120 if target == "rv32imc" else 4096)
    assert not any(size for name, size in sizes.items() if name.endswith((".data", "bss", ".sdata")))
    needed = run(tmp_path, "nm", "-u", "bitdial.o").decode().split()[1::2]
    assert all(name.startswith("__") and "mem" not in name for name in needed), "only compiler arithmetic"


def test_a_prelude_builds_without_warnings_or_is_left_to_the_program(tmp_path):
    model, config = text_encoder(), PRESETS["reference"]
    write_folder(tmp_path, driver_files() | model_files(model, image := compile_model(model, config), "net"))
    assert printed(tmp_path, 'SHOW("%s", NET_ARGUMENT_1_NAME); SHOW("%d", NET_INPUT_0_CODE_BYTES);') == [
        "mask",
        "2",
    ]
    prelude = model.boundary.prelude
    prelude = msgspec.structs.replace(
        prelude, steps=(*prelude.steps, Step(op="sin", sources=("ids",), target="wave"))
    )
    model = msgspec.structs.replace(model, boundary=msgspec.structs.replace(model.boundary, prelude=prelude))
    assert b"write_arguments" not in model_files(model, image, "net")["net_image.h"]


def test_names_stay_text(tmp_path):
    model = classifier()
    layers = [
        msgspec.structs.replace(layer, name=name)
        for layer, name in zip(model.layers, [*AWKWARD, "last but one", "last"], strict=True)
    ]
    port = msgspec.structs.replace(model.boundary.inputs[0], name=AWKWARD[0])
    boundary = msgspec.structs.replace(model.boundary, inputs=(port,))
    profiles = {AWKWARD[1]: {AWKWARD[2]: 3}}
    export(tmp_path, msgspec.structs.replace(model, layers=layers, boundary=boundary, profiles=profiles))
    body = """
        const char *names[] = NET_WIDTH_NAMES, *layers[] = NET_LAYER_NAMES;
        const uint8_t widths[] = NET_PROFILE_0_WIDTHS;
        const uint16_t computes[NET_COMPUTES] = NET_COMPUTE_LAYERS;
        for (int i = 0; i < NET_WIDTHS; ++i) SHOW("%s", names[i]);
        SHOW("%s", NET_INPUT_0_NAME); SHOW("%s", NET_PROFILE_0_NAME);
        SHOW("%d", widths[1]); SHOW("%d", widths[2]); SHOW("%s", layers[computes[NET_COMPUTES - 1]]);
    """
    assert printed(tmp_path, body) == [*(layer.name for layer in layers), *AWKWARD[:2], "8", "3", "last"]


def test_the_header_says_what_is_left_to_the_program(tmp_path):
    export(tmp_path, channels_first())
    body = """
        const int shape[] = NET_OUTPUT_0_SHAPE;
        SHOW("%s", NET_OUTPUT_0_NAME); SHOW("%d", shape[1]); SHOW("%s", NET_OUTPUT_1_REMAINING);
        #ifdef NET_OUTPUT_0_REMAINING
        #error The driver does transposes.
        #endif
        SHOW("%.4s", (const char *)net_image);
    """
    assert printed(tmp_path, body, "net_image.S") == ["maps", "9", "softmax", "BDLI"]


def test_the_header_lists_the_steps_that_are_left(tmp_path):
    model = channels_first()
    steps = (
        Step(op="mul", sources=("chances", "half"), target="halved"),
        Step(op="add", sources=("halved", "grid"), target="moved"),
    )
    boundary = msgspec.structs.replace(
        model.boundary,
        tail=model.boundary.tail + steps,
        constants={"half": np.float32([0.5]), "grid": np.ones((1, 12), np.float32)},
        results=(model.boundary.results[0], Result(name="moved", value="moved", shape=(1, 12))),
    )
    body = 'const char *steps[] = NET_STEPS; for (int i = 0; i < NET_STEPS_LEFT; ++i) SHOW("%s", steps[i]);'
    export(tmp_path, msgspec.structs.replace(model, boundary=boundary))
    assert printed(tmp_path, body) == [
        "v1 = softmax(output 1, [1])",
        "v2 = mul(v1, [0.5])",
        "result 1 = add(v2, constant of shape [1, 12])",
    ]
    export(tmp_path, classifier())
    assert printed(tmp_path, body) == []


def test_the_header_says_what_has_collapsed(tmp_path):
    export(tmp_path, measured())
    names = "PREPARED", "COLLAPSED", "PROFILE_0_COLLAPSED", "PROFILE_1_COLLAPSED"
    assert printed(tmp_path, "".join(f'SHOW("%x", NET_{name});' for name in names)) == ["110", "6", "1", "0"]


def test_a_model_without_weights_has_a_valid_header(tmp_path):
    sketch = Sketch()
    sketch.max_pool(sketch.input(4, 4, 8), 2)
    export(tmp_path, sketch.model())
    assert printed(tmp_path, 'const char *names[] = NET_WIDTH_NAMES; SHOW("%d", NET_WIDTHS + !!*names);') == [
        "0"
    ]


@pytest.mark.parametrize(
    ("name", "stem"),
    [("ResNet-18.v2", "resnet_18_v2"), ("8 bits", "net_8_bits"), ("сеть", "net"), ('../"a', "a")],
)
def test_any_file_name_gives_identifiers(name, stem):
    model = classifier()
    files = model_files(model, compile_model(model, PRESETS["tiny"]), name)
    assert set(files) == {f"{stem}_image.{suffix}" for suffix in ("bin", "S", "h")}


def test_the_command_writes_a_folder_that_builds(tmp_path):
    modelfile.save(channels_first(), tmp_path / "net.bitdial")
    folder = tmp_path / "new" / "generated"
    words = [str(tmp_path / "net.bitdial"), "--config", "xc7a35t", "--batch", "2", "-o", str(folder)]
    files = json.loads(CliRunner().invoke(command, [*words, "--json"], catch_exceptions=False).stdout)[
        "files"
    ]
    assert sorted(files) == sorted(map(str, folder.iterdir()))
    body = 'SHOW("%d", NET_BATCH); SHOW("%u", (unsigned)bitdial_data_offset(net_image, sizeof net_image));'
    assert printed(folder, body, "bitdial.c", "net_image.S") == ["2", "4096"]
    assert "leaves softmax to your program" in CliRunner().invoke(command, words).stdout
