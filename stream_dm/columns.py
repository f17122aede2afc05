"""Arrow columns as the numpy arrays that kernels read, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

TIMESTAMP = pa.timestamp("us", tz="UTC")


def values(column: pa.Array, dtype: type[np.generic]) -> Array:
    """The buffer of a fixed-width column, without a copy. What stands under a NULL is arbitrary."""
    if len(column) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * np.dtype(dtype).itemsize)


def flags(column: pa.Array) -> Array:
    """A BOOLEAN column with NULL as false."""
    return values((column.fill_null(False) if column.null_count else column).cast(pa.uint8()), np.bool_)


def present(column: pa.Array) -> Array:
    """Which rows are not NULL."""
    return flags(column.is_valid()) if column.null_count else np.ones(len(column), np.bool_)


def floats(column: pa.Array) -> Array:
    """A numeric or BOOLEAN column as float64 with NaN for NULL."""
    doubles = column.cast(pa.float64(), safe=False)
    return values(doubles.fill_null(np.nan) if doubles.null_count else doubles, np.float64)


def empty_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def concat_rows(parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """One or more batches of one schema, end to end, copied only when several hold rows."""
    filled = [part for part in parts if part.num_rows] or parts[:1]
    return filled[0] if len(filled) == 1 else pa.concat_batches(filled)
