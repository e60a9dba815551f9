"""The array type, and the matrix products that the passes spend their time in."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Product: TypeAlias = Callable[[Array, Array], object]
"""Given `(columns, out)`, it writes `matrix @ columns`."""

unwarned = np.errstate(all="ignore")
"""A decorator: an overflow or a NaN is for the debugger to report, not for NumPy."""

_HALF = np.dtype(np.float16)
_CACHE_LINE = 64
_COLUMNS_PER_PRODUCT = 512
_CACHED_MATRIX = 50_000  # elements; a larger one takes too long to transpose
# OpenBLAS repacks the matrix for each product of more terms than this. A little above it, blocks of rows are quicker.
_UNPACKED_TERMS = 1_000_000


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Starting on a cache line: NumPy's own arrays seldom do, and every wide load then touches two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def widened(array: Array) -> Array:
    """float16 has no BLAS; like a GPU, accumulate its products in float32 and round the result."""
    return array.astype(np.float32) if array.dtype == _HALF else array


def times(matrix: Array, batch: int, room: Callable[[tuple[int, ...]], Array]) -> Product:
    """For use at every step. `room` lends an aligned array of a shape, for as long as that use lasts."""
    if matrix.dtype == _HALF:
        wide = widened(matrix)
        return lambda columns, out: np.copyto(out, wide @ widened(columns))
    if batch == 1 and matrix.size < _CACHED_MATRIX:  # a vector's product is quicker column by column
        by_columns = room(matrix.shape[::-1]).T
        by_columns[...] = matrix
        return by_columns.dot
    matrix = np.ascontiguousarray(matrix)
    terms = matrix.size * batch
    blocks = 2 if terms <= 2 * _UNPACKED_TERMS else 4
    if batch == 1 or not _UNPACKED_TERMS < terms <= 4 * _UNPACKED_TERMS or len(matrix) % blocks:
        return matrix.dot
    stacked = matrix.reshape(blocks, -1, matrix.shape[1])
    return lambda columns, out: np.matmul(stacked, columns, out.reshape(blocks, -1, batch))


def sum_of_outer_products(left: Array, right: Array, out: Array) -> None:
    """The sum over time of `left[t] @ right[t].T`, in stretches whose transposed copies stay in the cache."""
    if left.shape[2] == 1 and out.dtype != _HALF:  # nothing needs transposing
        np.matmul(left[..., 0].T, right[..., 0], out)
        return
    steps = max(1, _COLUMNS_PER_PRODUCT // left.shape[2])
    total = _as_columns(left[:steps]) @ _as_columns(right[:steps]).T
    for start in range(steps, len(left), steps):
        total += _as_columns(left[start : start + steps]) @ _as_columns(right[start : start + steps]).T
    out[...] = total


def _as_columns(frames: Array) -> Array:
    """From (time, units, batch) to (units, time * batch). Each unit's batch moves as one element, which is quicker."""
    frames = np.ascontiguousarray(widened(frames))
    batches = frames.view(f"V{frames[0, 0].nbytes}")[..., 0]
    return batches.T.copy().view(frames.dtype)


@unwarned
def norm(array: Array) -> float:
    """The Euclidean norm of all elements; finite whenever the true norm is."""
    flat = widened(array).ravel("K")
    squares = float(flat.dot(flat))
    if 1e-30 < squares < np.inf or not flat.size:
        return squares**0.5
    largest = float(np.abs(flat).max())
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.linalg.norm(flat.astype(np.float64) / largest))
