import numpy as np
import pytest
import torch

from bitdial_golden.training import postprocess
from bitdial_spec.host import operations

ARITY = {"where": 3} | dict.fromkeys(
    "add sub mul div pow atan2 maximum minimum gt ge eq concat matmul".split(), 2
)
NUMBERS = {"reshape": (9, 2), "transpose": (2, 0, 1), "take": (1, 2, 0, 0)}
NUMBERS |= dict.fromkeys(["softmax", "log_softmax", "sum", "mean", "max"], (1, 2))


@pytest.mark.parametrize("op", sorted(operations.OPERATIONS))
def test_every_operation_is_the_hosts(op):
    random = np.random.default_rng(0)
    operands = [random.uniform(0.1, 3, (4, 2, 3, 3)).astype(np.float32) for _ in range(ARITY.get(op, 1))]
    if op == "lookup":
        operands.append(np.floor(operands[0] % 2))
    if op == "take_along":
        operands.append(np.floor(operands[0][..., ::-1]))
    if op == "where":
        operands[0] = np.floor(operands[0])
    numbers = NUMBERS.get(op, (1,))
    found = torch.vmap(lambda *x: postprocess.compute(op, x, numbers))(*map(torch.from_numpy, operands))
    with np.errstate(invalid="ignore"):
        expected = [operations.compute(op, sample, numbers) for sample in zip(*operands, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
