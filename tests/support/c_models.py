"""Small models for the tests of the C driver and its files."""

import msgspec
import numpy as np

from bitdial_sim.stimulus import Sketch
from bitdial_spec.model.agreement import Agreement
from bitdial_spec.model.boundary import Boundary, Input, Output, Prelude, Result, Step


def classifier():
    sketch = Sketch(1)
    x = sketch.conv(sketch.input(6, 5, 3), 16, 3, pads=1)
    for _ in range(9):  # More layers than one WIDTHS register holds.
        x = sketch.conv(x, 16)
    sketch.conv(x, 10, (6, 5), pinned=True, wide=True)
    model = sketch.model()
    stem = msgspec.structs.replace(model.layers[0], allowed=(8, 6, 4))
    return msgspec.structs.replace(model, layers=(stem, *model.layers[1:]), prepared=(8, 4))


def measured():
    """The classifier with made-up records: it is degraded at 3 bits, and has collapsed at 2 and 1.

    Its two profiles measured the opposite of what their layers' sensitivity suggests.
    """
    model = classifier()
    names = [conv.name for conv in model.convs]
    losses = tuple(0.2 * 4.0**-width for width in range(1, 9))
    return msgspec.structs.replace(
        model,
        prepared=(8, 4, 2),
        agreement={1: 0.1, 2: 0.3, 3: 0.75, 4: 0.95, **dict.fromkeys(range(5, 9), 0.99)},
        agreement_samples=128,
        width_samples={2: 16},
        sensitivity=dict.fromkeys(names, losses) | {names[0]: tuple(5 * loss for loss in losses)},
        errors={name: (0.02 if at < 3 else 0.5,) * 8 for at, name in enumerate(names)},
        profiles={"ruined": {names[1]: 6}, "lucky": {names[0]: 1, names[1]: 1}},
        profile_agreement={"ruined": Agreement(0.2, 128), "lucky": Agreement(0.95, 128)},
    )


def channels_first():
    """Takes (C, H, W) with a gain for each channel. Gives (C, H, W), and a flattened softmax of another."""
    sketch = Sketch(2)
    x = sketch.input(7, 5, 3)
    maps, scores = sketch.conv(x, 9, 3, pads=1), sketch.conv(x, 2, 3, 2, wide=True)
    scaling = {"gain": (0.5, 1.0, 3.0), "offset": (0.25,)}
    boundary = Boundary(
        inputs=(Input(name="x", tensor=x, shape=(3, 7, 5), split=(3, 7, 5), order=(1, 2, 0), **scaling),),
        outputs=(Output(tensor=maps), Output(tensor=scores)),
        tail=(
            Step(op="transpose", sources=(maps,), target="maps", numbers=(2, 0, 1)),
            Step(op="transpose", sources=(scores,), target="turned", numbers=(2, 0, 1)),
            Step(op="reshape", sources=("turned",), target="flat", numbers=(1, 12)),
            Step(op="softmax", sources=("flat",), target="chances", numbers=(1,)),
        ),
        results=(
            Result(name="maps", value="maps", shape=(1, 9, 7, 5)),
            Result(name="chances", value="chances", shape=(1, 12)),
        ),
    )
    return msgspec.structs.replace(sketch.model(), boundary=boundary)


def text_encoder():
    """Takes token ids and a padding mask. Its prelude has every operation that can be written as C."""
    sketch = Sketch(3)
    x, mask = sketch.input(1, 6, 12, int16=True), sketch.input(1, 1, 6)
    y = sketch.norm(x)
    y = sketch.attention(sketch.centred(y, 12), y, y, 2, mask=mask)
    sketch.norm(sketch.conv(y, 12, residual=x, int16=True), int16=True)
    model = sketch.model()

    def step(target, op, *sources, numbers=()):
        return Step(op=op, sources=sources, target=target, numbers=numbers)

    steps = (
        step("counts", "cumsum", "mask", numbers=(1,)),
        step("places", "mul", "counts", "mask"),
        step("positions", "lookup", "position table", "places"),
        step("words", "lookup", "word table", "ids"),
        step("scaled", "mul", "words", "gains"),
        step("sum", "add", "scaled", "positions"),
        step("turned", "transpose", "sum", numbers=(0, 2, 1)),
        step("front", "take", "turned", numbers=(1, 4, 0, 11, 2, 3)),
        step("back", "take", "turned", numbers=(1, *range(5, 12))),
        step("joined", "concat", "front", "back", numbers=(1,)),
        step("tokens", "transpose", "joined", numbers=(0, 2, 1)),
        *(step(op, op, "tokens") for op in ("abs", "sign", "trunc")),
        *(step(op, op, "abs", "gains") for op in ("gt", "ge", "eq", "maximum", "minimum")),
        step("quotient", "div", "maximum", "gains"),
        step("difference", "sub", "quotient", "trunc"),
        step("chosen", "where", "gt", "difference", "minimum"),
        step("signed", "mul", "chosen", "sign"),
        step("flat", "reshape", "mask", numbers=(1, 1, 6)),
        step("padding", "where", "flat", "zero", "masked"),
    )
    random = np.random.default_rng(0)
    constants = {
        "word table": random.normal(0, 40, (50, 12)),
        "position table": random.normal(0, 10, (7, 12)),
        "gains": random.uniform(0.3, 2, 12),
        "zero": np.zeros(1),
        "masked": np.full(1, -1000),
    }
    prelude = Prelude(
        arguments=tuple(Input(name=name, tensor="", shape=(6,), dtype="int64") for name in ("ids", "mask")),
        steps=steps,
        constants={name: array.astype(np.float32) for name, array in constants.items()},
    )
    inputs = Input(name="signed", tensor=x, shape=(6, 12)), Input(name="padding", tensor=mask, shape=(1, 6))
    boundary = msgspec.structs.replace(model.boundary, inputs=inputs, prelude=prelude)
    return msgspec.structs.replace(model, boundary=boundary)
