"""A compiled image in a device's memory, which turns input codes into output codes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from bitdial_compiler.image import Codes, Image
from bitdial_spec.config import WORD_BYTES
from bitdial_spec.errors import BitdialError
from bitdial_spec.isa import TRACE_WORDS
from bitdial_spec.model import check_width

from .connection import Connection
from .progress import progress_bar
from .registers import RunError
from .stats import Stats, Tally


class Program:
    """An image that has been uploaded to a core. It is uploaded again whenever it may have been damaged."""

    def __init__(self, connection: Connection, image: Image) -> None:
        for name, value in connection.core.config.hardware.items():
            if image.config.hardware[name] != value:
                raise BitdialError(
                    f"the image was compiled for {name} = {image.config.hardware[name]}, and this core has "
                    f"{name} = {value}; compile it for this core"
                )
        self.image = image
        self._connection = connection
        self._loaded = True
        self._in_transaction = False
        self._resets_at_upload: int | None = None
        """The core's `resets` when the image was uploaded, or None if the copy in memory may be damaged."""
        with connection.lock:
            self.window = connection.allocator.allocate(image.size)
            """The part of the device's memory that the core may access while it runs this image."""
            try:
                self._make_ready()
            except BaseException:
                self.unload()
                raise

    def run(self, codes: Mapping[str, Codes], widths: Mapping[str, int]) -> tuple[dict[str, Codes], Stats]:
        """Runs any number of samples, and returns the output and kept tensors with the core's counters.

        All arrays are (N, H, W, C). `widths` holds the bit width of each layer that has weights.
        """
        with self.transaction():
            image = self.image
            samples = self.count_samples(codes)
            self.set_widths([widths[name] for name in image.width_layers])
            results = {
                name: np.empty((samples, *placement.shape), placement.dtype)
                for name, placement in (image.outputs | image.kept).items()
            }
            tally = Tally(image.trace_layers)
            with progress_bar("Running", samples, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
                for first in range(0, samples, image.batch):
                    part = slice(first, min(first + image.batch, samples))

                    def report(share: float, part: slice = part) -> None:
                        bar.update(part.start + share * (part.stop - part.start) - bar.n)

                    self.write_inputs(codes, part)
                    outputs = self.execute(image, tally, report)
                    for name, result in results.items():
                        result[part] = outputs[name][: part.stop - first]
                    report(1)
            return results, tally.stats(samples, widths)

    def switch(self, image: Image) -> bool:
        """Changes to another image of the same model, and uploads only what follows the weights.

        Returns False, and changes nothing, if the weights differ or the new image does not fit in place.
        """
        with self._connection.lock:
            if image is self.image:
                return True
            shared = image.program_offset
            if shared != self.image.program_offset or not self.image.data.startswith(image.data[:shared]):
                return False
            with self.transaction():
                if not self._connection.allocator.grow(self.window, image.size):
                    return False
                self.image = image
                self._upload(shared)
            return True

    def unload(self) -> None:
        with self._connection.lock:
            self._loaded = False
            self._connection.allocator.release(self.window)

    def count_samples(self, codes: Mapping[str, Codes]) -> int:
        """Checks the type and shape of each input's codes, and returns the number of samples."""
        samples = len(next(iter(codes.values()), ()))
        for name, placement in self.image.inputs.items():
            shape, dtype = (samples, *placement.shape), placement.dtype
            if name not in codes or (codes[name].dtype, codes[name].shape) != (dtype, shape):
                raise BitdialError(f"tensor {name!r} needs {dtype} codes of shape {shape}")
        return samples

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Reserves the core, with this image intact in its memory, and fails if it is reset meanwhile.

        `set_widths`, `write_inputs` and `execute` must be called inside one. Nothing that was read can be
        trusted until it has ended. It costs one register read at each end, and a nested one costs nothing.
        """
        with self._connection.lock:
            if self._in_transaction:
                yield
                return
            self._make_ready()
            self._in_transaction = True
            try:
                yield
            finally:
                self._in_transaction = False
            self._connection.core.check_not_reset()

    def set_widths(self, widths: Sequence[int]) -> None:
        """Sets the layers' bit widths, which are in the order of an image's `width_layers`."""
        self._connection.core.set_widths([check_width(width) for width in widths])

    def write_inputs(self, codes: Mapping[str, Codes], part: slice) -> None:
        """Writes the samples in `part`, which are at most one batch, to the device's memory."""
        transport, base = self._connection.transport, self.window.offset
        for name, placement in self.image.inputs.items():
            transport.write_memory(base + placement.offset, placement.pack(codes[name][part]))
            transport.flush(base + placement.offset, placement.size)

    def execute(self, image: Image, tally: Tally, report: Callable[[float], object]) -> dict[str, Codes]:
        """Starts the core once, adds its counters to `tally`, and returns the results for a whole batch.

        `image` is the loaded one, or another that describes a program in the same data. A long run calls
        `report` with the share of it that is done.
        """
        core, transport, base = self._connection.core, self._connection.transport, self.window.offset
        results = image.outputs | image.kept
        trace = base + image.trace_offset, len(image.trace_layers) * TRACE_WORDS * WORD_BYTES
        written = [trace, *((base + placement.offset, placement.size) for placement in results.values())]
        for span in written:  # A dirty line that the cache evicted later would overwrite the core's results.
            transport.flush(*span)
        core.select(
            address=transport.memory.base + base,
            size=image.size,
            program_offset=image.program_offset,
            program_bytes=image.program_bytes,
        )
        try:
            registers = core.run(lambda computes: report(computes / max(len(image.compute_layers), 1)))
        except RunError as error:
            self._resets_at_upload = None  # The cause may be a damaged image.
            # If every compute instruction has completed, the last layer's stores were under way.
            layer = image.compute_layers[error.computes :][:1] or image.compute_layers[-1:]
            raise BitdialError(f"{error}, in layer {layer[0]!r}" if layer else str(error)) from error
        for span in written:
            transport.invalidate(*span)
        records, *outputs = (transport.read_memory(*span) for span in written)
        tally.add(registers, records)
        return {name: results[name].unpack(data) for name, data in zip(results, outputs, strict=True)}

    def _make_ready(self) -> None:
        if not self._loaded:
            raise BitdialError("this model has been unloaded; load it again")
        self._connection.make_ready()
        if self._resets_at_upload != self._connection.core.resets:
            self._upload(0)

    def _upload(self, start: int) -> None:
        """Uploads the image's data from byte `start` on."""
        self._resets_at_upload = None
        self._connection.upload(self.window.offset + start, self.image.data[start:])
        self._connection.transport.flush(self.window.offset + start, self.image.size - start)
        self._resets_at_upload = self._connection.core.resets
