import numpy as np
import pytest

from bitdial_spec import host
from bitdial_spec.errors import BitdialError
from bitdial_spec.model.boundary import Boundary, Input, Prelude, Step

TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)
SHAPES = {"tokens": (1, 3, 2), "padding": (1, 1, 3)}
BOUNDARY = Boundary(
    inputs=(
        Input(name="words", tensor="tokens", shape=(3, 2), gain=(2.0,)),
        Input(name="mask", tensor="padding", shape=(3,)),
    ),
    outputs=(),
    results=(),
    prelude=Prelude(
        arguments=tuple(Input(name=name, tensor="", shape=(3,), dtype="int64") for name in ("ids", "mask")),
        steps=(Step(op="lookup", sources=("table", "ids"), target="words"),),
        constants={"table": TABLE},
    ),
)


def test_the_inputs_are_rows_of_the_table_and_plain_arguments():
    ids, mask = np.array([[4, 0, 1], [2, 2, 3]]), np.array([[1, 1, 0], [1, 0, 0]])
    reals = host.real_inputs(BOUNDARY, SHAPES, {"mask": mask, "ids": ids})
    np.testing.assert_array_equal(reals["tokens"][:, 0], 2 * TABLE[ids])
    np.testing.assert_array_equal(reals["padding"][:, 0, 0], mask)


@pytest.mark.parametrize("wrong", [5, -1, -100])
def test_an_id_without_a_row_is_refused_by_name(wrong):
    ids = np.array([[0, 0, 0], [1, wrong, 1]])
    with pytest.raises(BitdialError, match=f"'ids' gives the id {wrong} in sample 1.*'words'.* 0 to 4"):
        host.real_inputs(BOUNDARY, SHAPES, (ids, np.ones_like(ids)))
