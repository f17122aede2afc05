"""Feature columns as one numeric matrix. The encoding has no state, so rows can be stored and learned later."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm import columns
from stream_dm.columns import Array
from stream_dm.errors import UsageError
from stream_dm.jit import kernel
from stream_dm.models.base import Feature
from stream_dm.state.arrays import read_only
from stream_dm.state.keys import KeyIndex

MAX_FEATURES = 1000
CATEGORY_BITS = 52
# Squares of differences, divided by small variances, must stay finite.
_LARGEST = 1e75
_NUMBER, _BOOLEAN, _TEXT = range(3)


class FeatureEncoder:
    """The matrix holds the numbers, then the booleans (0 or 1), then the text, with NaN for what is missing.

    A text value is its 52-bit hash, so no dictionary grows with the number of categories.
    """

    def __init__(self, schema: pa.Schema, features: Sequence[Feature]) -> None:
        if not 1 <= len(features) <= MAX_FEATURES:
            raise UsageError(f"A model takes from 1 to {MAX_FEATURES:,} FEATURES; this has {len(features):,}.")
        kinds = {feature: _kind(feature, schema.field(feature.column).type) for feature in features}
        self.features = tuple(sorted(features, key=kinds.__getitem__))
        """In the order of the matrix's columns."""
        self.numbers, self.booleans, self.texts = (
            sum(kinds[feature] == kind for feature in features) for kind in (_NUMBER, _BOOLEAN, _TEXT)
        )
        self.width = len(features)

    def encode(self, rows: pa.RecordBatch) -> Array:
        matrix = np.empty((rows.num_rows, self.width))
        for index, feature in enumerate(self.features):
            column = rows.column(feature.column)
            is_text = index >= self.numbers + self.booleans
            _fill_column(matrix, index, _hashes(column) if is_text else _numbers(column))
        return matrix


def _kind(feature: Feature, kind: pa.DataType) -> int:
    if pa.types.is_boolean(kind):
        return _BOOLEAN
    if pa.types.is_string(kind):
        return _TEXT
    if any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        return _NUMBER
    raise UsageError(
        f"The feature {feature.name} is not a number, a boolean or text. "
        "Compute one from it, such as hour(ts) or len(items)."
    )


def _numbers(column: pa.Array) -> Array:
    return read_only(columns.floats(column))


def _hashes(column: pa.Array) -> Array:
    distinct = KeyIndex([column.type])
    slots = distinct.slots([column], len(column))
    hashes = (distinct.hashes >> np.uint64(64 - CATEGORY_BITS)).astype(np.float64)[slots]
    return read_only(np.where(columns.present(column), hashes, np.nan))


@kernel
def _fill_column(matrix: Array, index: int, values: Array) -> None:
    for row in range(len(values)):
        value = values[row]
        matrix[row, index] = min(max(value, -_LARGEST), _LARGEST) if abs(value) < np.inf else np.nan
