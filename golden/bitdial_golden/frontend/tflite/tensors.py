"""Decodes a TFLite tensor: how it is quantized, and the elements of a constant."""

import math
from typing import Any

import numpy as np
import tflite

from bitdial_spec.host.operations import Array

from ..ir import Unsupported, check_size
from ..ops.quantized import CODE_RANGES, Coding
from .file import Tensor, enumeration

FLOATS = frozenset(["float16", "bfloat16", "float32", "float64"])
WHOLE = frozenset("bool int4 int8 uint8 int16 uint16 int32 uint32 int64 uint64".split())
_INDEX_VECTORS = enumeration(tflite.SparseIndexVector)


def user_type(tensor: Tensor) -> str:
    """Returns the NumPy type that stands for the tensor's. Every floating-point type becomes float32."""
    if tensor.dtype not in FLOATS | WHOLE:
        raise Unsupported(f"its tensor {tensor.name!r:.100} holds {tensor.dtype}; use float, int8 or uint8")
    return "float32" if tensor.dtype in FLOATS else tensor.dtype.replace("int4", "int8")


def coding_of(tensor: Tensor, value: Any) -> Coding | None:
    """Returns how a tensor with this value is quantized, or None if it is not.

    A constant of int32 is left as it is. It is an index, or a bias whose scale its operator implies.
    """
    if tensor.other_quantization:
        raise Unsupported(f"its tensor {tensor.name!r:.100} is quantized in blocks; quantize per channel")
    constant = isinstance(value, np.ndarray)
    if tensor.dtype not in CODE_RANGES or not tensor.scale.any() or (constant and tensor.dtype == "int32"):
        return None
    zero_point = tensor.zero_point if tensor.zero_point.size else 0
    return Coding.of(value, tensor.scale, zero_point, tensor.axis, CODE_RANGES[tensor.dtype])


def stored_elements(tensor: Tensor) -> Array:
    """Returns the elements of a constant, with any codes as they are stored."""
    contents, dtype, count = tensor.contents, user_type(tensor), math.prod(tensor.shape)
    if contents is None:
        return np.zeros(tensor.shape, dtype)
    if tensor.dtype == "int4":  # Two to a byte, the low half first.
        elements = np.stack([contents << 4, contents], 1).view(np.int8).ravel()[:count] >> 4
    elif tensor.dtype == "bfloat16":
        elements = (contents.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif tensor.dtype == "bool":
        elements = contents != 0
    else:
        elements = contents.view(tensor.dtype)
    if tensor.sparsity:
        dense = np.zeros(count, elements.dtype)
        if tensor.zero_point.size == 1:
            dense += tensor.zero_point.astype(elements.dtype)
        dense[_sparse_places(tensor.sparsity, tensor.shape)] = elements
        elements = dense
    if elements.size < count:
        raise Unsupported(f"its tensor {tensor.name!r:.100} is cut short; the file is damaged")
    return elements[:count].astype(dtype).reshape(tensor.shape)


def _sparse_places(sparsity: Any, shape: tuple[int, ...]) -> Array:
    """Returns where in the flattened tensor each stored element of a sparse one belongs.

    The elements are the leaves of a tree with a level for each axis, and for each axis of a block. A level
    either has every index, or lists those under each parent, as in compressed sparse rows.
    """
    rank, count = len(shape), math.prod(shape)
    if not rank <= sparsity.DimMetadataLength() <= 2 * rank:
        raise ValueError("its sparse tensor has the wrong number of levels")
    order = sparsity.TraversalOrderAsNumpy()[: 2 * rank].tolist()
    levels = list(map(sparsity.DimMetadata, range(sparsity.DimMetadataLength())))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block in range(len(levels) - rank):
        axis = sparsity.BlockMap(block)
        strides.append(strides[axis])
        strides[axis] *= levels[order.index(rank + block)].DenseSize()
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            if len(places) * level.DenseSize() > count:
                raise ValueError("its sparse tensor has too many elements")
            places = np.add.outer(places, np.arange(level.DenseSize()) * strides[axis]).ravel()
        else:
            children = np.diff(_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
            if children.sum() != len(indices):
                raise ValueError("its sparse tensor's indices do not add up")
            places = np.repeat(places, children) + indices * strides[axis]
    return places


def _index_vector(kind: int, table: Any) -> Array:
    vector = getattr(tflite, _INDEX_VECTORS[kind])()
    vector.Init(table.Bytes, table.Pos)
    check_size([vector.ValuesLength()])
    return np.asarray(vector.ValuesAsNumpy(), np.int64)
