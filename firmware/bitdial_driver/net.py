"""A loaded model as the user sees it: arrays in, arrays out, at any bit width."""

import abc
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import NDArray

import bitdial_compiler
from bitdial_compiler.image import Codes, Image
from bitdial_compiler.perf.segments import estimate_mean
from bitdial_spec.host import Results, decode_outputs, encode_inputs, saturation, slivers
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.collapse import diagnose, refuse_collapsed

from .cascades import CascadeRunner
from .connection import Connection
from .loaded_image import Program
from .stats import Stats
from .warning import AgreementWarning, warn

SATURATION_LIMIT = 0.1
"""The share of an input that may lie outside its calibrated range without a warning."""

type InputCodes = Mapping[str, NDArray[np.int8 | np.int16]]


class Net(abc.ABC):
    """A model that has been loaded on a device. `Device.load` returns one."""

    def __init__(self, model: QuantizedModel) -> None:
        self.model = model
        self.forced = False
        """Whether it runs at bit widths that have collapsed."""
        self._routes = [each for cascade in model.cascades.values() for each in cascade.routes]

    def run(self, x: object, bits: Bits | Callable[[], Bits] = 8) -> Results:
        """Runs the model on `x` with its weights read at `bits`.

        Returns what the source model would, as NumPy arrays. If `bits` is a `Policy` or any other function,
        it is called once for all the samples.
        """
        bits = bits() if callable(bits) else bits
        return decode_outputs(self.model, self._run_codes(self.encode(x, bits), bits))

    def encode(self, x: object, bits: Bits = 8) -> InputCodes:
        """Checks `x` and `bits`, warns if they look wrong, and returns the input codes, as `run` does."""
        self._check_width(bits)
        x = BatchReader(x).arrays(self.model.boundary.arguments)  # A generator can be read only once.
        codes = encode_inputs(self.model, x)
        self._warn_of_saturation(x, codes)
        for name in slivers(self.model, x, codes):
            warn(
                f"input {name!r} uses only a sliver of the range that the model was calibrated for, so "
                "rounding erases most of it; was it divided by 255 twice, or is it in other units?"
            )
        return codes

    def run_codes(self, codes: InputCodes, bits: Bits = 8) -> dict[str, Codes]:
        """Runs the model on integer codes, and returns the codes of its output and kept tensors.

        Each array is (N, H, W, C). A cascade returns only the output.
        """
        if self.model.agreement:  # A model that was built to test a core has no float model to follow.
            self._check_width(bits)
        return self._run_codes(codes, bits)

    @abc.abstractmethod
    def path_cycles(self, bits: Bits = 8) -> tuple[int, ...]:
        """Returns the cycles that one sample takes: a single number, or one for each check of a cascade.

        Cycles do not depend on the input, so a core measures them on a blank one. `stats` does not change.
        """

    def estimate_cycles(self, bits: Bits = 8) -> int:
        """Returns the cost model's cycles for one start command. For a cascade it returns the mean."""
        if cascade := self.model.cascade(bits):
            return estimate_mean(self.model, self._image(1), cascade)
        return bitdial_compiler.estimate(self._image(1), self.model.widths(bits)).cycles

    @property
    @abc.abstractmethod
    def stats(self) -> Stats:
        """The counters of the last run. They are all 0 before the first run, and after one that failed."""

    @abc.abstractmethod
    def unload(self) -> None:
        """Frees the model's memory on the device. Dropping the last reference does the same."""

    @abc.abstractmethod
    def _run_codes(self, codes: InputCodes, bits: Bits) -> dict[str, Codes]: ...

    @abc.abstractmethod
    def _image(self, samples: int) -> Image:
        """Returns the model compiled for the batch that suits that many samples."""

    def _check_width(self, bits: Bits) -> None:
        """Refuses bit widths that have collapsed, and warns of any other doubt about them."""
        if problem := diagnose(self.model, bits):
            if not self.forced:
                refuse_collapsed(self.model, bits)
            warn(problem, AgreementWarning)

    def _warn_of_saturation(self, x: object, codes: InputCodes) -> None:
        # A saturated value has the lowest or highest code. Counting those is far quicker than `saturation`.
        if all(
            np.count_nonzero(array == np.iinfo(array.dtype).min)
            + np.count_nonzero(array == np.iinfo(array.dtype).max)
            <= SATURATION_LIMIT * array.size
            for array in codes.values()
        ):
            return
        for name, share in saturation(self.model, x).items():
            if share > SATURATION_LIMIT:
                warn(
                    f"over {SATURATION_LIMIT:.0%} of input {name!r} saturates, being outside the range that "
                    "the model was calibrated for; was it normalised twice, or not at all?"
                )


class CoreNet(Net):
    """A model on a core. Unless `batch` is fixed, each run picks the batch that suits its sample count."""

    def __init__(
        self, connection: Connection, model: QuantizedModel, batch: int | None, keep: Collection[str]
    ) -> None:
        super().__init__(model)
        self._connection = connection
        self._keep = tuple(keep)
        self._fixed_batch = batch
        self._batch_by_samples = {0: 1, 1: 1}
        self._image_by_batch: dict[int, Image] = {}
        self._stats = Stats()
        self.program = Program(connection, self._image(1))

    def _run_codes(self, codes: InputCodes, bits: Bits) -> dict[str, Codes]:
        with self._connection.lock:
            self._stats = Stats()
            if cascade := self.model.cascade(bits):
                results, self._stats = self._cascade_runner().run(codes, cascade)
            else:
                results, self._stats = self._run_plain(codes, self.model.widths(bits))
        return results

    def path_cycles(self, bits: Bits = 8) -> tuple[int, ...]:
        inputs = self.program.image.inputs
        blank = {name: np.zeros((1, *place.shape), place.dtype) for name, place in inputs.items()}
        if cascade := self.model.cascade(bits):
            return self._cascade_runner().path_cycles(blank, cascade)
        _, stats = self._run_plain(blank, self.model.widths(bits))
        return (stats.cycles,)

    @property
    def stats(self) -> Stats:
        return self._stats

    def unload(self) -> None:
        self.program.unload()

    def _run_plain(self, codes: InputCodes, widths: Mapping[str, int]) -> tuple[dict[str, Codes], Stats]:
        samples = self.program.count_samples(codes)
        with self.program.transaction():
            self._select_batch(samples)
            return self.program.run(codes, widths)

    def _cascade_runner(self) -> CascadeRunner:
        # It is not kept, since a reference cycle would delay freeing the memory of a net that is dropped.
        return CascadeRunner(self.model, self.program, self._select_batch)

    def _select_batch(self, samples: int) -> None:
        """Switches to the image that suits that many samples, or to the smallest if it does not fit."""
        if not self.program.switch(self._image(samples)):
            self.program.switch(self._image(1))

    def _image(self, samples: int) -> Image:
        config = self._connection.core.config
        if not self._fixed_batch and samples not in self._batch_by_samples:
            self._batch_by_samples[samples] = bitdial_compiler.choose_batch(self.model, config, samples)
        batch = self._fixed_batch or self._batch_by_samples[samples]
        if batch not in self._image_by_batch:
            self._image_by_batch[batch] = bitdial_compiler.compile_model(
                self.model, config, batch=batch, keep=self._keep, routes=self._routes or None
            )
        return self._image_by_batch[batch]
