import dataclasses
import math
import random

import msgspec
import numpy as np
import pytest

from bitdial_compiler import compile_model, estimate
from bitdial_compiler.lowering import im2col
from bitdial_golden.reference import run_codes
from bitdial_sim.stimulus import KINDS, Sketch, random_inputs, random_model, random_widths
from bitdial_spec.config import CHOICES, PRESETS, Config
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import Compute, Mode, Opcode
from bitdial_spec.layers import Factor
from compiler.extremes import EXTREMES, extreme_model
from compiler.machine import Machine, decode

REFERENCE, TINY = PRESETS["reference"], PRESETS["tiny"]
SMALLEST = Config(rows=16, columns=8, lanes=4, scratchpad_kib=4, accumulator_depth=16, weight_fifo_kib=1)


def random_config(seed):
    choose = random.Random(seed).choice
    while True:
        fields = {name: choose(values) for name, values in CHOICES.items()}
        try:
            return Config(**fields | {"scratchpad_kib": choose([4, 4, 8, 16, 64])})
        except BitdialError:
            pass


def check(model, config, seeds=(0, 3), **options):
    """Compares a compiled model with golden. The seed varies inputs, bit widths, memory and queue order."""
    image = compile_model(model, config, **options)
    for seed in seeds:
        codes, widths = random_inputs(model, seed, image.batch), random_widths(model, seed)
        found = Machine(image, seed).run(codes, widths)
        for name, expected in run_codes(model, codes, widths, list(found)).items():
            np.testing.assert_array_equal(found[name], expected, err_msg=name)
    return image


def computes(image):
    return [instruction for instruction in image.instructions if isinstance(instruction, Compute)]


def moved(image, opcode):
    return 8 * sum(i.run * i.inner * i.outer for i in image.instructions if i.opcode == opcode)


@pytest.mark.parametrize("seed", range(120))
def test_random_models_equal_golden_on_random_configurations(seed):
    choose, config = random.Random(seed).choice, random_config(seed)
    model = random_model(config, seed, layers=choose([2, 4, 7]), elements=choose([300, 1500, 3000]))
    keep = [name for name in model.tensors if choose(range(7)) == 0]
    check(model, config, [seed], batch=choose([1, 1, 2, 5]), keep=keep)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("config", [SMALLEST, REFERENCE], ids=["smallest", "reference"])
def test_each_kind_of_layer(kind, config):
    for seed in range(4):
        check(random_model(config, seed, layers=1, elements=2000, kinds=[kind]), config, [seed])


@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((37, 30, 3), (7, 2, 3)),
        ((21, 16, 3), (7, 1, 3)),
        ((28, 20, 4), (8, 4)),
        ((30, 12, 3), (7, 2, 5, 2)),
        ((16, 16, 3), (3, 2, (0, 0, 1, 1))),
        ((49, 10, 1), ((10, 4), 2, (4, 1, 5, 1))),
        ((23, 9, 7), (3, 1, 2, 2)),
        ((24, 24, 3), (12, 12)),
        ((1, 4301, 1), ((1, 80), (1, 4))),
        ((1, 2103, 2), ((1, 32), (1, 1), (0, 15, 0, 16))),
        ((1, 4203, 3), ((1, 40), (1, 8), (0, 19, 0, 21))),
        ((1, 301, 1), ((1, 80), (1, 4))),
        ((1, 99, 3), ((1, 21), (1, 5), (0, 11, 0, 13))),
    ],
)
@pytest.mark.parametrize("config", [TINY, REFERENCE], ids=["tiny", "reference"])
def test_a_narrow_input_is_sent_once_and_packed_on_the_chip(shape, geometry, config):
    s = Sketch()
    x = s.input(*shape)
    s.conv(x, 40, *geometry)
    place = check(s.model(), config, batch=2).inputs[x]
    assert place.pixel_step == place.band * shape[2]


def test_a_tensor_between_fused_layers_never_reaches_memory():
    s = Sketch()
    x = s.input(40, 20, 8)
    y = s.conv(s.conv(s.conv(x, 64), 64, 3, 1, 1, groups=64), 8, residual=x)
    image = check(s.model(), dataclasses.replace(TINY, memory_bytes_per_cycle=0.5))
    assert moved(image, Opcode.STORE) == image.outputs[y].size


@pytest.mark.parametrize("batch", [1, 2])
def test_an_idle_bus_carries_the_lines_between_strips(batch):
    s = Sketch()
    y = s.conv(s.conv(s.conv(s.input(60, 20, 8), 32), 32, 3, 1, 1), 8, 5, 1, 2)
    image = check(s.model(), TINY, range(6), batch=batch)
    assert all(c.mode == Mode.CONV for c in computes(image))
    assert 0 < moved(image, Opcode.STORE) - image.outputs[y].size < batch * 60 * 20 * 32


@pytest.mark.parametrize(
    ("size", "batch"), [((41, 23), 1), ((41, 23), 2), ((4, 4), 5), ((5, 5), 5), ((1, 999), 1)]
)
def test_pixels_that_a_stride_steps_over_are_not_loaded(size, batch):
    s = Sketch()
    y = s.conv(s.input(*size, 64), 16, 1, 2)
    image = check(s.model(), TINY, range(6), batch=batch)
    assert moved(image, Opcode.LOAD) == batch * math.prod(s.shape(y)[:2]) * 64


UNFOLDED = {
    "dilated": ((20, 21, 16), (64, 3, 1, 2, 2), 1),
    "a short kernel row": ((20, 21, 20), (96, 3, 1, 1), 1),
    "strided": ((20, 21, 8), (128, 5, 2, (1, 2, 2, 1)), 1),
    "groups": ((12, 13, 64), (128, 3, 1, 1), 4),
    "strided groups": ((23, 24, 64), (128, 3, 2, 1), 4),
    "unaligned groups": ((12, 13, 36), (90, 3, 1, 1), 3),
    "a dilated signal": ((1, 300, 16), (64, (1, 3), 1, (0, 8, 0, 0), (1, 4)), 1),
}


@pytest.mark.parametrize("name", UNFOLDED)
def test_taps_are_unfolded_where_rows_would_idle(name, monkeypatch):
    shape, geometry, groups = UNFOLDED[name]
    s = Sketch()
    s.conv(s.input(*shape), *geometry, groups=groups)
    model, config = s.model(), Config(fold_planes=False)
    check(model, config, batch=2)
    cycles = estimate(compile_model(model, config), model.widths(8)).cycles
    monkeypatch.setattr(im2col, "WORTHWHILE", 1e-9)
    assert cycles < 0.9 * estimate(compile_model(model, config), model.widths(8)).cycles


@pytest.mark.parametrize("geometry", [(5, 1, 2), (13, 1, 6), (5, 2, 1), (4, 1, 3, 2)])
def test_a_large_max_pool_takes_one_axis_at_a_time(geometry):
    s = Sketch()
    s.max_pool(s.input(20, 19, 43), *geometry, clamp=True, lookup=True)
    image = check(s.model(), REFERENCE)
    assert all(1 in (c.kernel_height, c.kernel_width) for c in computes(image))


@pytest.mark.parametrize("channels", [80, 144, 147])
def test_a_global_pool_takes_tiles_that_divide_its_channels(channels):
    s = Sketch()
    s.average_pool(s.input(6, 7, channels), (6, 7), residual=s.input(1, 1, channels))
    assert len(computes(check(s.model(), REFERENCE))) == 1 + bool(channels % 8)


def test_a_7x7_stem_packs_two_words_a_column():
    s = Sketch()
    s.conv(s.input(32, 32, 3), 64, 7, 2, 3)
    packing = [c for c in computes(check(s.model(), REFERENCE)) if c.planes == 1]
    assert sum(c.height * c.width * c.tile_words for c in packing) == 17 * 32 * 2


def test_sums_overwrite_their_residual_when_two_would_not_fit():
    s = Sketch()
    x = s.conv(s.input(24, 24, 8), 32)
    for _ in range(3):
        x = s.conv(s.conv(x, 8, 3, 1, 1), 32, residual=x)
    s.average_pool(x, 24)
    image = check(s.model(), TINY, range(6))
    assert moved(image, Opcode.STORE) == 32
    assert any(c.residual_multiplier and c.residual == c.target for c in computes(image))


def test_a_batch_reads_the_weights_of_small_maps_once():
    s = Sketch()
    s.conv(s.conv(s.conv(s.input(1, 4, 64), 64, 3, 1, 1), 64, (1, 4)), 10, wide=True)
    assert len(computes(check(s.model(), REFERENCE, batch=9))) == 3


@pytest.mark.parametrize("stride", [1, 2])
def test_a_batch_in_tiles_shares_the_weights_too(stride):
    s = Sketch()
    s.conv(s.input(2 * stride, 2, 512), 512, 1, stride, residual=s.input(2, 2 // stride, 512))
    config = dataclasses.replace(TINY, scratchpad_kib=16, memory_bytes_per_cycle=1)
    image = check(s.model(), config, batch=8)
    assert estimate(image, {"conv0": 8}).weight_bytes <= 2 * 512 * 512


def test_a_batch_keeps_on_the_chip_what_one_sample_would():
    s = Sketch()
    x = s.conv(s.input(24, 24, 8), 32)
    y = s.gate(x, s.conv(s.average_pool(x, 24), 32))
    s.conv(s.conv(s.average_pool(y, 6, 6), 64, 4), 64, wide=True)
    one, many = compile_model(s.model(), TINY), check(s.model(), TINY, range(6), batch=6)
    assert moved(many, Opcode.STORE) < 6 * 24 * 24 * 32 // 4
    before, after = (estimate(image, s.model().widths(4)) for image in (one, many))
    assert after.cycles < 6 * before.cycles
    assert after.layers[-2].weight_bytes == before.layers[-2].weight_bytes


def test_more_lookup_tables_than_the_core_holds():
    s = Sketch()
    x = s.input(60, 30, 8)
    for channels in 32, 32, 32, 8:
        x = s.conv(x, channels, lookup=True)
    check(s.model(), TINY, range(6))


def test_sets_and_single_tables_take_turns_in_the_slots():
    s = Sketch()
    x = s.input(60, 30, 8)
    for by_channel in True, True, False, True, False, False, True:
        x = s.conv(x, 16, lookup=True, by_channel=by_channel)
    image = check(s.model(), TINY, range(6))
    loads = {(each.chip, each.run) for each in image.instructions if each.opcode == Opcode.LOAD_LOOKUP}
    assert loads == {(0, 32), (32, 32), (256, 128), (384, 128)}


@pytest.mark.parametrize(
    ("shape", "channels", "options"),
    [
        pytest.param((21, 16, 3), 13, {"kernel": 7, "stride": 2, "pads": 3}, id="stem"),
        pytest.param((1, 400, 1), 13, {"kernel": (1, 16), "stride": (1, 2)}, id="signal"),
        pytest.param((20, 20, 8), 70, {"kernel": 3, "dilation": 2}, id="im2col"),
        pytest.param((5, 5, 70), 45, {}, id="paired last tile"),
        pytest.param((5, 5, 48), 48, {"groups": 3}, id="groups"),
        pytest.param((5, 5, 33), 39, {"groups": 3}, id="unaligned groups"),
        pytest.param((5, 5, 6), 9, {"groups": 3}, id="small groups"),
        pytest.param((12, 31, 5), 5, {"kernel": 3, "pads": 1, "groups": 5}, id="folded depthwise"),
        pytest.param((30, 30, 9), 9, {"kernel": 29, "groups": 9}, id="split kernel"),
    ],
)
@pytest.mark.parametrize("config", [SMALLEST, REFERENCE], ids=["smallest", "reference"])
def test_each_channel_keeps_its_lookup_table(shape, channels, options, config):
    s = Sketch()
    s.conv(s.input(*shape), channels, lookup=True, by_channel=True, **options)
    assert any(each.by_channel for each in computes(check(s.model(), config)))


def test_an_int32_target_ignores_its_lookup_tables():
    s = Sketch()
    target = s.conv(s.input(3, 3, 9), 9, lookup=True, by_channel=True)
    s.tensors[target] = msgspec.structs.replace(s.tensors[target], wide=True, zero_point=0)
    assert moved(check(s.model(), TINY), Opcode.LOAD_LOOKUP) == 0


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize(
    "config", [SMALLEST, dataclasses.replace(SMALLEST, scratchpad_kib=512)], ids=["4", "512"]
)
def test_extreme_shapes(name, config):
    check(extreme_model(name), config, [3])


def test_a_signal_longer_than_any_field():
    s = Sketch()
    s.conv(s.input(1, 140_000, 8), 8, (1, 3), (1, 9), (0, 1, 0, 1))
    check(s.model(), REFERENCE, [0])


@pytest.mark.parametrize("factor", [Factor(1, 0), Factor(4, 0), Factor(1, 40), Factor(65535, 62)])
def test_a_selection_keeps_any_factor_exact(factor):
    s = Sketch()
    s.gather((s.input(3, 3, 9), range(3), range(3), [8, 1, 3]))
    part = msgspec.structs.replace(s.layers[0].parts[0], factor=factor)
    s.layers[0] = msgspec.structs.replace(s.layers[0], parts=(part,))
    check(s.model(), TINY)


def test_parts_may_overlap_in_channels_if_not_in_space():
    s = Sketch()
    a, b = s.input(2, 3, 12), s.input(2, 3, 12)
    s.gather(
        (a, [0, 1, -1, -1, -1], range(3), [*range(10), -1, -1, -1]),
        (b, [-1, -1, 1, 0, -1], range(3), [-1, -1, -1, *range(9), -1]),
    )
    check(s.model(), TINY)


def test_every_tensor_can_be_kept():
    model = random_model(TINY, 5, layers=8)
    assert set(check(model, TINY, keep=model.tensors).kept) == set(model.tensors)


def test_the_image_describes_its_program():
    model = random_model(TINY, 1, layers=8)
    image = compile_model(model, TINY)
    assert tuple(decode(image)) == image.instructions
    pairs = zip(image.compute_layers, computes(image), strict=True)
    assert tuple(layer for layer, compute in pairs if compute.trace) == image.trace_layers
    assert moved(image, Opcode.TRACE) == 16 * len(image.trace_layers) <= image.size - image.trace_offset


def test_the_weights_are_the_same_for_any_batch_and_every_time():
    model = random_model(TINY, 2, layers=8)
    one, many = compile_model(model, TINY), compile_model(model, TINY, batch=3)
    assert one.data[: one.program_offset] == many.data[: many.program_offset]
    assert one.data == compile_model(model, TINY).data


def test_a_window_that_cannot_fit_is_refused_with_both_sizes():
    s = Sketch()
    s.conv(s.input(1, 1, 4096), 8)
    with pytest.raises(BitdialError, match=r"'conv0' needs 4104 bytes of scratchpad.* has 4096"):
        compile_model(s.model(), SMALLEST)


def test_a_window_that_just_fits():
    s = Sketch()
    s.conv(s.input(1, 1, 4088), 8)
    check(s.model(), SMALLEST)


def with_weights(products, code, bias):
    s = Sketch()
    s.conv(s.input(1, 1, products), 1, wide=True)
    conv = s.layers[0]
    conv.weights[:], conv.tables.bias[:], conv.tables.weight_zero[:] = code, bias, 0
    return s.model()


def test_sums_are_proved_to_fit_to_the_last_unit():
    room = (1 << 31) - 1 - 32768 * 128 * 255
    check(with_weights(32768, -128, room), REFERENCE)
    with pytest.raises(BitdialError, match=r"'conv0': at 8 bits .* to 2147483648"):
        compile_model(with_weights(32768, -128, room + 1), REFERENCE)


def test_too_many_products_are_refused():
    with pytest.raises(BitdialError, match=r"'conv0': each output sums 65808 products.* 65793"):
        compile_model(with_weights(65800, 0, 0), REFERENCE)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"batch": 0}, "batch must"), ({"batch": 1 << 30}, "bytes of memory"), ({"keep": ["no"]}, "named 'no'")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(BitdialError, match=message):
        compile_model(random_model(TINY, 0), TINY, **options)
