"""Layers just past the limits of a 4 KiB scratchpad or of an instruction's fields."""

from bitdial_sim.stimulus import Sketch

EXTREMES = {
    "a row longer than the scratchpad": lambda s: s.conv(s.input(3, 300, 16), 9, 3, 1, 1),
    "a pixel longer than the scratchpad": lambda s: s.conv(s.input(2, 2, 4104), 4104, 2, groups=4104),
    "more outputs than the scratchpad": lambda s: s.conv(s.input(1, 2, 8), 1100, wide=True),
    "a pooling window larger than the scratchpad": lambda s: s.max_pool(s.input(40, 30, 9), (39, 30)),
    "a depthwise window larger than the scratchpad": lambda s: s.conv(
        s.input(2, 700, 9), 9, (2, 699), groups=9, residual=s.input(1, 2, 9)
    ),
    "more taps than an instruction has": lambda s: s.average_pool(s.input(1, 4096, 2), (1, 4096)),
    "more kernel rows than an instruction has": lambda s: s.average_pool(s.input(4096, 1, 2), (4096, 1)),
    "more tiles than an instruction has": lambda s: s.max_pool(s.input(1, 2, 8 * 4096 + 1), 1),
    "rows dilated beyond their field": lambda s: s.conv(
        s.input(600, 2, 8), 8, (3, 1), 1, (512, 0, 512, 0), 512
    ),
    "rows strided beyond their field": lambda s: s.conv(s.input(1100, 1, 8), 8, (3, 1), 512, (1, 0, 1, 0)),
    "columns dilated beyond their field": lambda s: s.conv(
        s.input(1, 30, 8), 8, (1, 3), 1, (0, 1 << 17, 0, 1 << 17), (1, 1 << 17)
    ),
    "taps further apart than the scratchpad": lambda s: s.conv(s.input(40, 40, 16), 8, 3, 1, 15, 15),
    "outputs that see only padding": lambda s: s.conv(s.input(2, 2, 9), 9, 1, 1, 20),
    "rows in reverse": lambda s: s.gather((s.input(70, 20, 9), range(69, -1, -1), range(20), range(9))),
    "a gather of nothing": lambda s: s.gather((s.input(2, 2, 3), [-1, -1], [0], [0, 1])),
}

ROW_EXTREMES = {
    "a norm longer than the scratchpad": lambda s: s.norm(s.input(1, 2, 2203, int16=True)),
    "a softmax longer than the scratchpad": lambda s: s.softmax(s.input(2, 1, 4101), int16=True),
    "a product longer than the scratchpad": lambda s: s.product(s.input(1, 9, 1501), s.input(1, 9, 1501)),
    "groups that fit only some at a time": lambda s: s.norm(s.input(7, 9, 66), groups=22, int16=True),
    "a group larger than the scratchpad": lambda s: s.norm(s.input(20, 15, 15), "rms", groups=3),
    "a transposition larger than the scratchpad": lambda s: s.transpose(s.input(2, 270, 43)),
    "attention whose planes do not fit": lambda s: s.attention(
        s.input(1, 5, 6, zero_point=0), s.input(1, 700, 6), s.input(1, 700, 18), 2, mask=s.input(1, 1, 700)
    ),
    "heads that are divided by one long row": lambda s: s.divide(
        s.input(1, 2, 18), s.exp(s.input(2, 2, 4100)), 2
    ),
    "a bias larger than the scratchpad": lambda s: s.matmul(
        s.input(2, 40, 16, zero_point=0),
        s.input(2, 50, 16),
        2,
        transposed=True,
        residual=s.constant(2, 40, 50, int16=True),
    ),
    "a product with its own source added": lambda s: s.matmul(
        x := s.input(1, 30, 8, zero_point=0), s.input(1, 8, 8), transposed=True, residual=x
    ),
    "a reshape to one long pixel": lambda s: s.reshape(s.input(30, 20, 9, int16=True), 1, 1),
    "a resize of rows longer than the scratchpad": lambda s: s.interpolate(
        s.interpolate(s.input(2, 150, 32), 0, 3), 1, 201, corners=True
    ),
}
"""These need the option `transformers`."""


def extreme_model(name):
    sketch = Sketch()
    (EXTREMES | ROW_EXTREMES)[name](sketch)
    return sketch.model()
