"""The C driver, built with sanitizers and linked to the Verilated core, against the Python driver."""

import dataclasses
import enum
import itertools
import re
import select
import shutil
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import bitdial_sim
from bitdial_compiler import compile_model
from bitdial_compiler.c_image.imagefile import (
    FILE_VERSION,
    FileHeader,
    TensorRecord,
    encode_image,
    record_bytes,
    seal,
)
from bitdial_driver import CoreDevice
from bitdial_driver.c_export import C_FOLDER, driver_files, model_files
from bitdial_golden.reference import run_codes
from bitdial_sim.simulator import Simulator, build_harness
from bitdial_sim.stimulus import KINDS, Sketch, kinds_for, random_inputs, random_model, random_widths
from bitdial_sim.tools.design import core_sources
from bitdial_spec.config import CHOICES, PRESETS
from bitdial_spec.fields import bit_fields
from bitdial_spec.folders import write_folder
from bitdial_spec.host import decode_outputs, encode_inputs
from bitdial_spec.host.operations import compute
from bitdial_spec.model.collapse import has_collapsed
from bitdial_spec.registers import REGISTERS, Fault, Status
from support.availability import unavailable
from support.c_models import channels_first, classifier, measured, text_encoder

CONFIG = dataclasses.replace(PRESETS["tiny"], transformers=True)
MODEL = classifier()
IMAGE = compile_model(MODEL, CONFIG)
FILE = encode_image(MODEL, IMAGE)
TEXT = text_encoder()
TEXT_IMAGE = compile_model(TEXT, CONFIG, batch=2)
Result = enum.IntEnum(
    "Result", re.findall(r"^    BITDIAL_(\w+)", (C_FOLDER / "bitdial.h").read_text(), re.MULTILINE), start=0
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("gcc") or not shutil.which("g++"):
        unavailable("needs gcc and g++ with their sanitizers")
    folder = tmp_path_factory.mktemp("c")
    write_folder(folder, driver_files() | model_files(MODEL, IMAGE, "net"))
    write_folder(folder, model_files(TEXT, TEXT_IMAGE, "text"))
    library = build_harness(CONFIG, core_sources(CONFIG, fast_cells=True), optimised=True)
    flags = ["-I.", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2", "-g"]
    harness = Path(bitdial_sim.__file__).with_name("harness")
    objects = ["bitdial.o", "example.o", "net_image.o", "text_image.o", library]
    for command in (
        ["gcc", *flags, *strict, "-c", "bitdial.c", C_FOLDER / "example.c"],
        ["gcc", "-c", "net_image.S", "text_image.S"],
        ["g++", *flags, "-iquote", harness, Path(__file__).with_name("c_host.cpp"), *objects, "-o", "host"],
    ):
        subprocess.run(command, cwd=folder, check=True, timeout=600)
    return folder / "host"


class Host:
    """Speaks to c_host.cpp. Arrays travel in one file."""

    def __init__(self, process, folder):
        self.process, self.exchange = process, folder / "exchange"

    def __call__(self, command, *numbers, data=None, slot=0):
        if data is not None:
            self.exchange.write_bytes(bytes(data))
        print(command, slot, *(*numbers, 0, 0, 0)[:3], "exchange", file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 300)[0], f"{command} did not return"
        answer = self.process.stdout.readline()
        assert answer, f"the program died in {command}"
        result, *details, what = answer.rstrip().split(" ", 6)
        names = "found", "expected", "fault", "offset", "computes"
        self.failure = types.SimpleNamespace(what=what, **dict(zip(names, map(int, details), strict=True)))
        return int(result)

    def ok(self, *arguments, **options):
        assert Result(self(*arguments, **options)) == Result.OK, self.failure

    def refusal(self, *arguments, **options):
        return Result(self(*arguments, **options)), self.failure.what

    def read(self, kind, index, sample, count, slot=0):
        self.ok(f"read_{kind}", index, sample, count, slot=slot)
        return np.fromfile(self.exchange, np.int32 if kind == "codes" else np.float32)

    def write_all(self, model, codes, slot=0):
        for index, port in enumerate(model.boundary.inputs):
            for sample, array in enumerate(codes[port.tensor]):
                self.ok(
                    "write_codes16" if array.itemsize == 2 else "write_codes",
                    index,
                    sample,
                    data=array.tobytes(),
                    slot=slot,
                )

    def check_all(self, model, expected, slot=0):
        for index, port in enumerate(model.boundary.outputs):
            for sample, array in enumerate(expected[port.tensor]):
                found = self.read("codes", index, sample, array.size, slot)
                np.testing.assert_array_equal(found, array.ravel())


@pytest.fixture
def host(program, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], cwd=tmp_path, text=True, **pipes) as process:
        try:
            yield Host(process, tmp_path)
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def device():
    with CoreDevice(Simulator(CONFIG)) as device:
        yield device


@pytest.fixture
def works(host, device):
    """Loads MODEL, and returns a function that checks that a run produces the Python driver's outputs."""
    net, codes = device.load(MODEL), random_inputs(MODEL, 0)
    host.ok("load", IMAGE.size, data=FILE)
    host.write_all(MODEL, codes)

    def check(bits=8):
        host.ok("run")
        host.check_all(MODEL, net.run_codes(codes, bits))

    return check


def with_word(contents, offset, value):
    return contents[:offset] + value.to_bytes(4, "little") + contents[offset + 4 :]


def header_offset(field):
    return bit_fields(FileHeader)[field].offset // 8


@pytest.mark.parametrize("seed", range(12))
def test_random_models_give_the_python_drivers_codes(host, device, seed):
    kinds = kinds_for(CONFIG) if seed > 5 else KINDS
    model, batch = random_model(CONFIG, seed, elements=600, kinds=kinds), 1 + seed % 3
    image, net = compile_model(model, CONFIG, batch=batch), device.load(model, batch=batch)
    host.ok("use_interrupts", seed % 2)
    host.ok("load", image.size, data=encode_image(model, image))
    for turn in range(2):
        codes, widths = random_inputs(model, seed + turn, batch), random_widths(model, seed + turn)
        host.ok("widths", data=[widths[name] for name in image.width_layers])
        host.write_all(model, codes)
        host.ok("run")
        host.check_all(model, net.run_codes(codes, widths))
        assert host("cycles") == pytest.approx(net.stats.cycles, abs=4)


def test_every_width_gives_each_layer_one_that_it_allows(host, works):
    works()
    for bits in 8, 1, 8, 2, 3, 4, 5, 6, 7:
        host.ok("bits", bits)
        works(bits)


def test_floats_are_the_python_drivers_bit_for_bit_in_the_source_models_order(host, device):
    model = channels_first()
    image, (port,) = compile_model(model, CONFIG, batch=2), model.boundary.inputs
    scale = model.tensors[port.tensor].scale
    steps = np.random.default_rng(0).integers(-300, 300, (2, 3, 7, 5)) / 2  # Half are ties, some saturate.
    x = ((steps * scale - port.offset) / np.reshape(port.gain, (3, 1, 1))).astype(np.float32)
    x[0, :, 0, :2] = 3e38, -3e38
    host.ok("load", image.size, data=encode_image(model, image))
    for sample in range(2):
        host.ok("write_floats", 0, sample, data=x[sample].tobytes())
    host.ok("run")

    codes = device.load(model).run_codes(encode_inputs(model, x))
    host.check_all(model, codes)
    maps, chances = decode_outputs(model, codes)
    for sample in range(2):
        np.testing.assert_array_equal(host.read("floats", 0, sample, maps[0].size), maps[sample].ravel())
        scores = host.read("floats", 1, sample, 12)
        np.testing.assert_array_equal(compute("softmax", [scores], (0,)), chances[sample])


def test_token_ids_give_the_python_drivers_result(host, device):
    ids, mask = np.array([[3, 49, 0, 7, 1, 1], [9, 8, 7, 6, 5, 4]]), np.array([[1, 1, 1, 1, 0, 0], [1] * 6])
    host.ok("load", TEXT_IMAGE.size, data=encode_image(TEXT, TEXT_IMAGE))
    for sample in range(2):
        host.ok("write_arguments", sample, data=np.int32([ids[sample], mask[sample]]).tobytes())
    for wrong in -1, 50:
        data = np.int32([[2, 2, wrong, 2, 2, 2], mask[0]]).tobytes()
        assert host.refusal("write_arguments", 0, data=data) == (Result.BAD_ARGUMENT, "id")
        assert (host.failure.found, host.failure.expected) == (2, 50)
    assert host.refusal("write_codes", 0, 0, data=bytes(72)) == (Result.BAD_ARGUMENT, "code size")
    host.ok("run")
    for sample, expected in enumerate(device.load(TEXT).run((ids, mask))):
        np.testing.assert_array_equal(host.read("floats", 0, sample, expected.size), expected.ravel())


def test_the_interrupt_comes_once_a_run_and_only_if_asked_for(host, works):
    works()
    assert host("interrupts") == 0
    host.ok("use_interrupts", 1)
    works(), works()
    assert host("interrupts") == 2


def test_two_models_share_a_core_and_one_is_fed_while_the_other_runs(host, device, works):
    other = channels_first()
    image, codes = compile_model(other, CONFIG), random_inputs(other, 1)
    host.ok("bits", 3)
    host.ok("start")
    host.ok("load", image.size, data=encode_image(other, image), slot=1)
    host.write_all(other, codes, slot=1)
    assert host("start", slot=1) == host("read_codes", 0, 0, 10) == host("poll") == Result.RUNNING
    host.ok("wait", 100_000)
    assert [host("poll"), host("poll")] == [Result.OK, Result.NO_RESULT]
    host.ok("run", slot=1)
    host.check_all(other, device.load(other).run_codes(codes), slot=1)
    works(3)


def test_a_file_runs_where_it_lies_but_may_not_overlap_otherwise(host, device):
    assert host.refusal("load", IMAGE.size, 0, 2048, data=FILE) == (Result.BAD_MEMORY, "overlap")
    host.ok("load", IMAGE.size, 0, host("data_offset"), data=FILE)
    host.write_all(MODEL, codes := random_inputs(MODEL, 5))
    host.ok("run")
    host.check_all(MODEL, device.load(MODEL).run_codes(codes))


def test_a_slow_run_times_out_and_the_next_one_works(host, works):
    works()
    host.ok("timeout", host("cycles") // 2)
    assert host("run") == Result.TIMEOUT
    assert 0 < host.failure.computes < len(IMAGE.compute_layers)
    assert host("read_codes", 0, 0, 10) == Result.NO_RESULT
    host.ok("timeout", 1_000_000)
    works()


def test_a_memory_that_does_not_answer_is_reported_until_it_does(host, works):
    host.ok("timeout", 3000)
    host.ok("freeze", 1)
    assert host("run") == host("run") == host("stop") == Result.STUCK
    host.ok("freeze", 0)
    host.ok("timeout", 1_000_000)
    works()


def test_a_bus_error_gives_its_offset_and_the_next_run_works(host, works):
    (output,) = IMAGE.outputs.values()
    host.ok("fail", output.offset, output.offset + 8)
    assert host("run") == Result.FAULT
    assert (host.failure.fault, host.failure.offset) == (Fault.BUS_ERROR, output.offset)
    host.ok("fail", 0, 0)
    works()


def test_a_reset_during_a_run_is_reported_and_one_between_inferences_does_no_harm(host, works):
    host.ok("start")
    host.ok("wait", 500)
    host.ok("reset")
    assert host("poll") == Result.WAS_RESET
    assert host.refusal("run") == (Result.NO_RESULT, "no input")
    host.write_all(MODEL, random_inputs(MODEL, 0))
    works()
    host.ok("reset")
    host.write_all(MODEL, random_inputs(MODEL, 0))
    works()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_reset_before_any_call_of_a_hook_gives_the_right_result_or_a_failure(host, batch):
    sketch = Sketch()
    sketch.conv(sketch.input(2, 2, 5), 8, 2)
    model = sketch.model()
    image = compile_model(model, CONFIG, batch=batch)

    def infer(seed):
        """Returns the first failure, after checking every result that was reported to be good."""
        codes = random_inputs(model, seed, batch)
        (inputs,), outputs = codes.values(), run_codes(model, codes, 8)[model.layers[-1].target]
        for sample in range(batch):
            if result := host("write_codes", 0, sample, data=inputs[sample].tobytes()):
                return result
        if result := host("run"):
            return result
        for sample in range(batch):
            if result := host("read_codes", 0, sample, 8):
                return result
            np.testing.assert_array_equal(np.fromfile(host.exchange, np.int32), outputs[sample].ravel())
        return Result.OK

    def load_and_infer(seed):
        host.ok("load", image.size, data=encode_image(model, image))
        return infer(seed)

    def reset_and_infer(seed):
        """The reset that is due then falls before, during or after the recovery from this one."""
        host.ok("reset")
        return infer(seed) and infer(seed)

    host.ok("timeout", 20_000)
    for attempt in load_and_infer, reset_and_infer:
        results = set()
        for call in itertools.count(1):
            host.ok("reset_at_call", call)
            results.add(attempt(2 * call))
            if host("reset_is_due"):
                break
            assert infer(2 * call + 1) == Result.OK, call
        host.ok("reset_at_call", 0)
        assert call > 20
        assert results <= {Result.OK, Result.WAS_RESET}
        assert attempt is reset_and_infer or Result.WAS_RESET in results


def test_after_a_reset_every_input_of_every_model_must_be_written_again(host, works):
    sketch = Sketch()
    sketch.conv(sketch.input(2, 2, 8), 8, residual=sketch.input(2, 2, 8))
    model = sketch.model()
    image, codes = compile_model(model, CONFIG), random_inputs(model, 0)
    host.ok("load", image.size, data=encode_image(model, image), slot=1)
    host.write_all(model, codes, slot=1)
    host.ok("reset")
    assert host("run") == Result.WAS_RESET
    assert host("write_codes", 1, 0, data=bytes(32), slot=1) == Result.WAS_RESET
    host.ok("write_codes", 1, 0, data=bytes(32), slot=1)
    assert host.refusal("run", slot=1) == (Result.NO_RESULT, "no input")
    host.write_all(model, codes, slot=1)
    host.ok("run", slot=1)
    host.check_all(model, run_codes(model, codes, 8), slot=1)


def test_a_file_that_ran_in_place_and_was_lost_in_a_reset_is_refused(host):
    host.ok("load", IMAGE.size, data=FILE)
    host.ok("load", IMAGE.size, 0, host("data_offset"), data=FILE)
    host.ok("reset")
    assert host.refusal("run") == (Result.BAD_IMAGE, "checksum")
    assert host("run") == Result.BAD_ARGUMENT


def test_a_run_left_by_an_earlier_program_is_stopped(host, works):
    host.ok("bits", 1)
    host.ok("start")
    host.ok("forget")
    assert host("register", REGISTERS["STATUS"].offset) == Status.BUSY
    host.ok("bits", 8)
    works()


def test_bad_arguments_are_named_and_change_nothing(host, works):
    layers, floats = len(MODEL.convs), np.ones(90, np.float32)
    assert host("read_codes", 0, 0, 10) == Result.NO_RESULT
    for what, command, numbers, data in (
        ("width", "bits", [0], None),
        ("width", "bits", [9], None),
        ("count", "widths", [], [4] * (layers + 1)),
        ("index", "write_codes", [1, 0], bytes(90)),
        ("sample", "write_codes", [0, 1], bytes(90)),
        ("count", "write_codes", [0, 0], bytes(89)),
        ("count", "read_floats", [0, 0, 11], None),
        ("width", "widths", [], [4] * (layers - 1) + [0]),
        ("not finite", "write_floats", [], np.append(floats[1:], np.float32("nan")).tobytes()),
        ("not finite", "write_floats", [], np.append(floats[1:], np.float32("-inf")).tobytes()),
    ):
        assert host.refusal(command, *numbers, data=data) == (Result.BAD_ARGUMENT, what)
    works()


@pytest.mark.parametrize("field", CHOICES)
def test_an_image_for_another_core_is_refused_by_the_field_that_differs(host, field):
    actual = getattr(CONFIG, field)
    other = next(value for value in CHOICES[field] if value != actual)
    config = dataclasses.replace(CONFIG)
    vars(config)[field] = other  # Only this field differs, even if the others would rule that out.
    image = dataclasses.replace(IMAGE, config=config)
    assert host.refusal("load", IMAGE.size, data=encode_image(MODEL, image)) == (Result.WRONG_CORE, field)
    assert (host.failure.found, host.failure.expected) == (actual, other)
    assert host("untouched") and not host("writes")
    assert host("run") == host("bits", 4) == host("write_codes", data=bytes(90)) == Result.BAD_ARGUMENT


def test_memory_that_the_core_cannot_use_is_refused(host):
    for what, size, displacement in (
        ("memory size", IMAGE.size - 1, 0),
        ("alignment", IMAGE.size, 2048),
        ("address range", IMAGE.size, 0xC000_0000 - 4096),
        ("address range", IMAGE.size, 1 << 32),
    ):
        assert host.refusal("load", size, displacement, data=FILE) == (Result.BAD_MEMORY, what)
        assert host("untouched")


def test_a_version_1_image_is_refused_by_its_version(host):
    contents = (Path(__file__).parents[2] / "spec/version1.bin").read_bytes()
    assert host.refusal("load", 1 << 16, data=contents) == (Result.BAD_IMAGE, "file version")
    assert (host.failure.found, host.failure.expected) == (1, FILE_VERSION)


def test_what_python_refuses_as_collapsed_is_refused_unless_the_image_was_forced(host, works):
    model, random = measured(), np.random.default_rng(0)
    mixed = [
        dict(zip(IMAGE.width_layers, random.integers(1, 9, 11).tolist(), strict=True)) for _ in range(40)
    ]
    choices = [model.widths(bits) for bits in (*range(1, 9), *model.profiles, *mixed)]
    assert 5 < sum(has_collapsed(model, widths) for widths in choices) < 45
    for force in True, False:
        host.ok("load", IMAGE.size, data=encode_image(model, IMAGE, force=force))
        for widths in choices:
            result = host("widths", data=[widths[name] for name in IMAGE.width_layers])
            assert result == (Result.COLLAPSED if has_collapsed(model, widths) and not force else Result.OK)
        refusal = Result.OK if force else Result.COLLAPSED
        assert [host("bits", bits) for bits in (8, 3, 2, 1)] == [Result.OK, Result.OK, refusal, refusal]
    host.write_all(MODEL, random_inputs(MODEL, 0))
    works(3)


def test_a_model_that_has_collapsed_at_8_bits_does_not_load(host):
    contents = encode_image(replace(MODEL, agreement={8: 0.5}), IMAGE)
    assert host.refusal("load", IMAGE.size, data=contents) == (Result.COLLAPSED, "collapsed")
    assert host("untouched") and host("run") == Result.BAD_ARGUMENT


def test_a_truncated_or_newer_file_is_refused(host):
    sizes = 0, 3, record_bytes(FileHeader) - 1, record_bytes(FileHeader), 4096, len(FILE) - 1
    for what, contents in (
        *(("file size", FILE[:size]) for size in sizes),
        ("file magic", bytes(len(FILE))),
        ("file version", seal(with_word(FILE, header_offset("file_version"), FILE_VERSION + 1))),
        ("format version", seal(with_word(FILE, header_offset("core_version"), 99))),
        ("checksum", FILE[:-1] + bytes([FILE[-1] ^ 1])),
    ):
        assert host.refusal("load", IMAGE.size, data=contents) == (Result.BAD_IMAGE, what)
        assert host("untouched")
    host.ok("load", IMAGE.size, data=FILE + bytes(100))  # As in a flash partition.


def test_a_flipped_bit_is_refused_wherever_it_is(host):
    anywhere = np.random.default_rng(0).integers(0, 8 * len(FILE), 100)
    for bit in [*range(8 * header_offset("config")), *anywhere]:
        contents = bytearray(FILE)
        contents[bit // 8] ^= 1 << bit % 8
        assert host("load", IMAGE.size, data=contents) == Result.BAD_IMAGE, bit


def test_wrong_fields_under_a_right_checksum_never_lead_outside_a_buffer(host):
    """The sanitizer is the judge. An empty program keeps the runs that reading needs quick."""
    model = channels_first()
    image = dataclasses.replace(compile_model(model, CONFIG), program_bytes=0)
    good = encode_image(model, image)
    results = set()
    host.ok("timeout", 2000)
    for offset in range(
        header_offset("data_offset"), record_bytes(FileHeader) + 3 * record_bytes(TensorRecord), 4
    ):
        right = int.from_bytes(good[offset : offset + 4], "little")
        for value in {0, right + 1, 4 * right + 4090, 1 << 31, -1} - {right}:
            result = host("load", image.size, data=seal(with_word(good, offset, value % (1 << 32))))
            results.add(result)
            if result == Result.OK:
                host("write_floats", data=bytes(4 * 105))
                host("write_codes", data=bytes(105))
                host("run")
                for index, count in enumerate((315, 12)):
                    results.add(("read", host("read_floats", index, 0, count)))
    assert results >= {Result.OK, Result.BAD_IMAGE, Result.BAD_MEMORY, ("read", Result.OK)}


def test_the_example_follows_the_battery_within_the_prepared_widths(host, device):
    net, (port,) = device.load(MODEL), MODEL.boundary.inputs
    x = np.random.default_rng(3).normal(0, 30 * MODEL.tensors[port.tensor].scale, (1, *port.shape))
    host.ok("example_open", IMAGE.size)
    for percent, bits in (100, 8), (71, 8), (70, 4), (5, 4):
        best = host("example_classify", percent, data=x.astype(np.float32).tobytes())
        assert best == net.run(x, bits).argmax()
        assert host("register", REGISTERS["WEIGHT_BYTES"].offset) == net.stats.weight_bytes
