"""Running weight, mean and variance of each feature: three runs of cells, updated in Welford's way."""

from stream_dm.columns import Array
from stream_dm.jit import inline

NO_SPREAD = 1e-100
"""A feature whose variance is at most this counts as constant."""


@inline
def moments_at(state: Array, at: int, width: int) -> tuple[Array, Array, Array]:
    """The weights, means and variances."""
    return state[at : at + width], state[at + width : at + 2 * width], state[at + 2 * width : at + 3 * width]


@inline
def add_to_moments(state: Array, at: int, x: Array, weight: float, keep: float) -> None:
    """Adds the features that are present, after multiplying the weight of the past by `keep`."""
    weights, means, variances = moments_at(state, at, len(x))
    for j in range(len(x)):
        present = x[j] == x[j]
        total = weights[j] * keep + (weight if present else 0.0)
        share = weight / total if present else 0.0
        gap = x[j] - means[j] if present else 0.0
        weights[j] = total
        means[j] += share * gap
        variances[j] = (1.0 - share) * (variances[j] + share * gap * gap)
