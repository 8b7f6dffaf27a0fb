"""The file that the C driver loads: a compiled image, preceded by what is needed to check it and use it.

Numbers are little-endian. The file holds, in order:

1. A `FileHeader`.
2. A `TensorRecord` for each input, and then for each output.
3. A `LayerRecord` for each layer with weights.
4. A word for each exception. These are sets of bit widths that were measured, with a verdict other than the
   one that their shares give. The word is the CRC-32 of the widths, one byte each.
5. The gains and offsets that scale the inputs.
6. Zeros up to a multiple of BASE_ALIGNMENT, so that an aligned file can run in place.
7. The image's data.
"""

import math
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from bitdial_spec.config import CHOICES
from bitdial_spec.errors import BitdialError
from bitdial_spec.fields import bit_fields, bits, pack
from bitdial_spec.isa import FORMAT_VERSION
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import Bits, QuantizedModel
from bitdial_spec.model.collapse import collapse_shares, has_collapsed
from bitdial_spec.model.modelfile import IMAGE_MAGIC
from bitdial_spec.registers import BASE_ALIGNMENT

from ..image import Image, Placement
from ..ir import round_up
from .ports import MAX_AXES, Port, input_ports, output_ports

FILE_MAGIC = int.from_bytes(IMAGE_MAGIC, "little")
FILE_VERSION = 2
WHOLE_SHARE = 1 << 20
"""Bit widths by layer have collapsed if their shares add up to this."""


@dataclass(frozen=True, kw_only=True)
class FileHeader:
    """The start of the file. Every version of the format keeps the first two fields."""

    magic: int = bits(32, "BDLI", default=FILE_MAGIC)
    file_version: int = bits(32, "The version of this file format", default=FILE_VERSION)
    checksum: int = bits(32, "The CRC-32 of zlib, over all that follows this field")
    file_bytes: int = bits(32, "The size of the whole file")
    core_version: int = bits(32, "What the VERSION register must hold", default=FORMAT_VERSION)
    config: int = bits(32 * len(CHOICES), "What the configuration registers must hold")
    data_offset: int = bits(32, "Where the data for the core's memory starts in the file")
    memory_bytes: int = bits(32, "For the SIZE register")
    program_offset: int = bits(32, "For the PROGRAM register")
    program_bytes: int = bits(32, "For the PROGRAM_BYTES register")
    batch: int = bits(32, "Samples in a run")
    inputs: int = bits(32, "The number of inputs")
    outputs: int = bits(32, "The number of outputs")
    widths: int = bits(32, "The number of layers with weights")
    collapsed: int = bits(32, "Bit n is set if the model is refused at n bits")
    exceptions: int = bits(32, "The number of exceptions to the layers' shares")


@dataclass(frozen=True, kw_only=True)
class LayerRecord:
    allowed: int = bits(32, "Bit n - 1 is set if a single bit width may give the layer n bits")
    shares: int = bits(32 * len(WIDTHS), "At 1 to 8 bits, its share of the loss at which the model collapses")


@dataclass(frozen=True, kw_only=True)
class TensorRecord:
    """Holds a tensor's `Placement`, and says how the user's array maps to it."""

    offset: int = bits(32, "Where the first sample starts in the core's memory")
    elements: int = bits(32, "Elements in a sample")
    height: int = bits(32, "Rows")
    width: int = bits(32, "Pixels in a row")
    channels: int = bits(32, "Elements in a pixel")
    sample_step: int = bits(32, "Bytes from one sample to the next")
    row_step: int = bits(32, "Bytes from one band of rows to the next")
    pixel_step: int = bits(32, "Bytes from one pixel to the next")
    band: int = bits(32, "Rows that are interleaved")
    item_bytes: int = bits(32, "1 for int8, 2 for int16, 4 for int32")
    fill: int = bits(32, "The byte that pads an input", signed=True)
    zero_point: int = bits(32, "The code of 0", signed=True)
    scale: int = bits(64, "A float64: the real value of a difference of 1 in an output's code")
    scaling_offset: int = bits(32, "Where an input's pairs of float32 gain and offset start in the file")
    scaling_step: int = bits(32, "Bytes from one channel's pair to the next, or 0 if they share one")
    axes: int = bits(64 * MAX_AXES, "Pairs of length and stride in the user's array, innermost first")


def record_bytes(record: type) -> int:
    return sum(field.bits for field in bit_fields(record).values()) // 8


def encode_image(model: QuantizedModel, image: Image, *, force: bool = False) -> bytes:
    """Returns the file for `image`, which was compiled from `model`. `force` allows every bit width."""
    inputs, outputs = input_ports(model), output_ports(model)
    layers, exceptions = _refusals(model, image, force)
    tables = b"".join(map(_packed, layers)) + np.array(exceptions, "<u4").tobytes()
    tables_offset = record_bytes(FileHeader) + (len(inputs) + len(outputs)) * record_bytes(TensorRecord)

    records = b""
    for port, source in zip(inputs, model.boundary.inputs, strict=True):
        pairs = np.stack(np.broadcast_arrays(source.gain, source.offset), axis=1)
        pairs = (pairs / model.tensors[port.tensor].scale).astype("<f4")
        step = pairs.strides[0] if len(pairs) > 1 else 0
        records += _tensor(model, port, image.inputs[port.tensor], tables_offset + len(tables), step)
        tables += pairs.tobytes()
    for port in outputs:
        records += _tensor(model, port, image.outputs[port.tensor])

    data_offset = round_up(tables_offset + len(tables), BASE_ALIGNMENT)
    header = FileHeader(
        file_bytes=data_offset + len(image.data),
        config=_words(*image.config.hardware.values()),
        data_offset=data_offset,
        memory_bytes=image.size,
        program_offset=image.program_offset,
        program_bytes=image.program_bytes,
        batch=image.batch,
        inputs=len(inputs),
        outputs=len(outputs),
        widths=len(image.width_layers),
        collapsed=0 if force else collapsed_mask(model),
        exceptions=len(exceptions),
    )
    return seal((_packed(header) + records + tables).ljust(data_offset, b"\0") + image.data)


def collapsed_mask(model: QuantizedModel) -> int:
    """Returns a number in which bit n is set if the model has collapsed at n bits."""
    return sum(1 << width for width in WIDTHS if has_collapsed(model, width))


def _refusals(model: QuantizedModel, image: Image, force: bool) -> tuple[list[LayerRecord], list[int]]:
    """Returns the records and the exceptions by which the C driver judges widths by layer as Python does."""
    whole = 0 if force else WHOLE_SHARE
    shares = {name: [round(whole * each) for each in row] for name, row in collapse_shares(model).items()}
    measured: list[Bits] = [] if force else [*WIDTHS, *model.profiles]
    exceptions = set()
    for widths in map(model.widths, measured):
        total = sum(shares[name][widths[name] - 1] for name in image.width_layers)
        if (total >= WHOLE_SHARE) != has_collapsed(model, widths):
            exceptions.add(zlib.crc32(bytes(widths[name] for name in image.width_layers)))
    allowed = {conv.name: sum({1 << (conv.width(n) - 1) for n in WIDTHS}) for conv in model.convs}
    layers = [LayerRecord(allowed=allowed[name], shares=_words(*shares[name])) for name in image.width_layers]
    return layers, sorted(exceptions)


def seal(contents: bytes) -> bytes:
    """Returns a file's contents with the checksum filled in."""
    start = bit_fields(FileHeader)["checksum"].offset // 8
    covered = contents[start + 4 :]
    return contents[:start] + zlib.crc32(covered).to_bytes(4, "little") + covered


def _tensor(
    model: QuantizedModel, port: Port, placement: Placement, scaling_offset: int = 0, scaling_step: int = 0
) -> bytes:
    if port.axes is None:
        raise BitdialError(
            f"the model rearranges input {port.name!r} along more than {MAX_AXES} axes, "
            "which an image file cannot describe"
        )
    tensor = model.tensors[port.tensor]
    height, width, channels = placement.shape
    axes = (*port.axes, *[(1, 0)] * (MAX_AXES - len(port.axes)))
    record = TensorRecord(
        offset=placement.offset,
        elements=math.prod(placement.shape),
        height=height,
        width=width,
        channels=channels,
        sample_step=placement.sample_step,
        row_step=placement.row_step,
        pixel_step=placement.pixel_step,
        band=placement.band,
        item_bytes=placement.item_bytes,
        fill=placement.fill,
        zero_point=tensor.zero_point,
        scale=int.from_bytes(struct.pack("<d", tensor.scale), "little"),
        scaling_offset=scaling_offset,
        scaling_step=scaling_step,
        axes=_words(*(number for axis in axes for number in axis)),
    )
    return _packed(record)


def _words(*values: int) -> int:
    """Joins 32-bit values into one field, the first lowest."""
    return sum(value << (32 * index) for index, value in enumerate(values))


def _packed(record: FileHeader | TensorRecord | LayerRecord) -> bytes:
    return pack(record).to_bytes(record_bytes(type(record)), "little")
