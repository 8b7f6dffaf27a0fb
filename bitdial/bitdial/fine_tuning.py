"""Fine-tuning for truncated weights, either in one call or as a module for a user's own training loop."""

from collections.abc import Callable, Iterable
from typing import Any

from bitdial_golden.frontend import cut
from bitdial_golden.training import loop, trainable
from bitdial_spec.errors import BitdialError

from .model import Model, warn_of_agreement


def finetune(
    source: Any,
    loader: object,
    *,
    outputs: str | Iterable[str] | None = None,
    report: Callable[[loop.TrainingResult], object] | None = None,
    **options: Any,
) -> Model:
    """Trains any model that `quantize` takes for several bit widths, as in `bits=(8, 4, 2, 1)`.

    `loader` is an iterable of batches, a `Dataset` or arrays, with or without labels. The source is not
    changed. The options are those of `bitdial_golden.training.loop.finetune`, and `report` is called with the
    run's figures. Like `quantize`, it warns of each trained bit width that is degraded or has collapsed.
    """
    if report is not None and not callable(report):
        raise BitdialError(f"report must be a function, such as print, not {report!r:.60}")
    result = loop.finetune(cut(source, outputs), loader, **options)
    if report:
        report(result)
    if not result.rank:
        warn_of_agreement(result.model)
    return Model.of(result.model)


class Trainable(trainable.Trainable):
    """`Trainable(source, calibration, bits=(8, 4, 2, 1))` is a module that is called as `module(x, bits)`."""

    def __init__(
        self, source: Any, calibration: object, *, outputs: str | Iterable[str] | None = None, **options: Any
    ) -> None:
        super().__init__(cut(source, outputs), calibration, **options)

    def to_model(self, *, settle: bool = True, imitated: bool = False) -> Model:
        return Model.of(super().to_model(settle=settle, imitated=imitated))
