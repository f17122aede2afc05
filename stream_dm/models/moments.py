"""Running weight, mean and variance of each feature: three runs of cells, updated in Welford's way."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline

NO_SPREAD = 1e-100
"""A feature whose variance is at most this counts as constant."""
# Under forgetting, a constant feature's moments would decay into subnormal numbers, which are very slow.
_FLUSH = 1e-70


@inline
def moments_at(state: Array, at: int, width: int) -> tuple[Array, Array, Array]:
    """The weights, means and variances."""
    return state[at : at + width], state[at + width : at + 2 * width], state[at + 2 * width : at + 3 * width]


@inline
def moment_cells(at: int, width: int) -> tuple[np.uint64, np.uint64, np.uint64]:
    """One feature's weight, mean and variance. Unsigned indices spare the test for negative ones."""
    return np.uint64(at), np.uint64(at + width), np.uint64(at + 2 * width)


@inline
def add_to_moments(state: Array, at: int, x: Array, weight: float, keep: float) -> None:
    """Adds the features that are present, after multiplying the weight of the past by `keep`."""
    for j in range(len(x)):
        if x[j] == x[j]:
            count, mean, variance = moment_cells(at + j, len(x))
            total = state[count] * keep + weight
            share, gap = weight / total, x[j] - state[mean]
            state[count] = total
            state[mean] = state[mean] + share * gap + _FLUSH - _FLUSH
            state[variance] = (1.0 - share) * (state[variance] + share * gap * gap) + _FLUSH**2
