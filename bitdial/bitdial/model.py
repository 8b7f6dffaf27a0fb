"""The quantized model as users see it: how to make, save and load one, and how to run its golden model."""

import functools
import os
from collections.abc import Iterable
from typing import Any, Self

from msgspec import structs
from numpy.typing import NDArray

from bitdial_compiler import compile_model, estimate
from bitdial_compiler.perf.segments import estimate_mean
from bitdial_driver.warning import AgreementWarning, warn
from bitdial_spec import host
from bitdial_spec.config import ConfigSource, resolve_config
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.model import Bits, QuantizedModel, modelfile
from bitdial_spec.model.boundary import ImageOptions
from bitdial_spec.model.collapse import Assessment, assess, diagnoses, has_collapsed

FilePath = str | os.PathLike[str]


class Model(QuantizedModel, frozen=True, kw_only=True):
    """One copy of 8-bit weights, with the tables to read them at any bit width. It is immutable."""

    @classmethod
    def of(cls, model: QuantizedModel) -> Self:
        return cls(**structs.asdict(model))

    def save(self, path: FilePath) -> None:
        """Writes a `.bitdial` file, whole or not at all."""
        modelfile.save(self, _checked_path(path))

    def golden(self, x: object, bits: Bits = 8) -> host.Results:
        """Returns what every device returns for `x`, bit for bit. It computes with integers in PyTorch.

        Unlike a device, it runs bit widths that have collapsed, with a warning.
        """
        from bitdial_golden import reference

        if has_collapsed(self, bits):
            warn_of_agreement(self, [bits])
        return reference.run(self, x, bits)

    def assess(self, bits: Bits = 8) -> Assessment:
        """Returns the verdict that devices go by at `bits`, and the agreement behind it."""
        return assess(self, bits)

    def estimate_cycles(self, bits: Bits = 8, config: ConfigSource = "reference") -> int:
        """Returns the cost model's cycles for one sample, or a cascade's mean. Nothing is simulated."""
        if cascade := self.cascade(bits):
            image = compile_model(self, resolve_config(config), routes=cascade.routes)
            return estimate_mean(self, image, cascade)
        return estimate(compile_model(self, resolve_config(config)), self.widths(bits)).cycles

    def with_profile(
        self,
        name: str,
        cycles: float,
        config: ConfigSource = "reference",
        *,
        source: Any = None,
        data: object = None,
    ) -> Self:
        """Returns a copy in which `bits=name` selects a bit width for each layer.

        The widths are those with the least estimated error whose estimated cycles stay within `cycles`. Their
        agreement is measured on `data` against the float model `source`. Without those, a new model uses the
        samples that it was made with, and a loaded one has only an estimate.
        """
        from bitdial_golden.data import import_graph
        from bitdial_golden.frontend import cut
        from bitdial_golden.metrics.measuring import Samples, measure_profile
        from bitdial_golden.ptq.mixed_precision import add_profile

        if (source is None) != (data is None):
            raise BitdialError("a profile is measured on `data` against the float model `source`; give both")
        image = compile_model(self, resolve_config(config))

        def cost(widths: dict[str, int]) -> dict[str, int]:
            return {layer.name: layer.cycles for layer in estimate(image, widths).layers}

        model, samples = add_profile(self, name, cost, cycles), self.probe.samples
        if source is not None:
            reader = BatchReader(data)
            samples = Samples.of(
                self,
                import_graph(cut(source, self.boundary.cut or None), reader),
                tuple(reader.arrays(self.boundary.arguments)),
            )
        if samples is not None:
            model = measure_profile(model, name, samples)
        warn_of_agreement(model, [name])
        return model

    def with_exits(self, data: object, labels: object = None, *, after: Iterable[str] | None = None) -> Self:
        """Returns a copy with newly trained early-exit heads. Only a cascade runs them.

        The heads follow the layers named in `after`, or else up to four layers spread through the model.
        `data` is arrays, a `Dataset` or an iterable of batches, with or without labels.
        """
        from bitdial_golden.early_exit.calibration import add_exits

        model = add_exits(self, BatchReader(data, labels), after)
        if dropped := ", ".join(repr(name) for name in self.cascades if name not in model.cascades):
            warn(f"the copy lacks {dropped}, which were calibrated for the old heads")
        return model

    def with_cascade(
        self,
        name: str,
        data: object,
        labels: object = None,
        *,
        loss: float = 0.01,
        bits: int | Iterable[int] | None = None,
        exits: bool = True,
        config: ConfigSource = "reference",
    ) -> Self:
        """Returns a copy in which `bits=name` exits early and escalates, for the fewest mean cycles.

        The cascade may use the bit widths in `bits`, by default the prepared ones, except any that have
        collapsed. On `data`, it loses less than `loss` of accuracy against the widest of them. On new data of
        the same kind it does so about four times in five. Neither the model nor its heads should have been
        trained on `data`.
        """
        from bitdial_golden.early_exit.calibration import add_cascade

        from .cascade import place_costs

        cycle_model = functools.partial(place_costs, self, config=resolve_config(config))
        return add_cascade(
            self, name, BatchReader(data, labels), cycle_model, loss=loss, bits=bits, exits=exits
        )

    def with_images(self, options: ImageOptions | None) -> Self:
        """Returns a copy that stores how pictures are preprocessed into its input."""
        from .data.pictures import Preprocessor

        if options:
            Preprocessor.of(self.boundary.arguments, options)
        return structs.replace(self, boundary=structs.replace(self.boundary, images=options))

    def read_pictures(self, files: FilePath | Iterable[FilePath]) -> NDArray[Any]:
        """Returns a batch for `run` or `golden`, made from image files with the stored preprocessing."""
        from .data.pictures import Preprocessor

        return Preprocessor.of(self.boundary.arguments, self.boundary.images).read(files)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name} {port.shape}" for port in self.boundary.arguments)
        weights = sum(conv.weights.size for conv in self.convs)
        return f"<Model of {inputs}: {weights:,} weights, prepared for {self.prepared} bits>"


def quantize(
    source: Any, calibration: object = None, *, outputs: str | Iterable[str] | None = None, **options: Any
) -> Model:
    """Quantizes a PyTorch module or program, an ONNX model, a TFLite or `.pt2` file, or "timm:NAME".

    `calibration` is an array, a `Dataset` or an iterable of batches; a few hundred real inputs are enough.
    `outputs` names inner tensors at which to stop. The other options are the fields of
    `bitdial_golden.ptq.options.Options`, such as `bits=(8, 4)`.

    It warns of each prepared bit width that is degraded or has collapsed.
    """
    from bitdial_golden.frontend import cut
    from bitdial_golden.ptq.quantize import quantize

    model = Model.of(quantize(cut(source, outputs), calibration, **options))
    warn_of_agreement(model)
    return model


def warn_of_agreement(model: QuantizedModel, choices: Iterable[Bits] | None = None) -> None:
    """Issues a warning with each diagnosis that `diagnoses` returns."""
    for problem in diagnoses(model, choices):
        warn(problem, AgreementWarning)


def load(path: FilePath) -> Model:
    """Reads a `.bitdial` file. Nothing in it is executed."""
    return Model.of(modelfile.load(_checked_path(path)))


def _checked_path(path: object) -> FilePath:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise BitdialError(f"a model's file is named by a string or a path, not by {path!r:.60}")
    return path
