"""Running means and variances that a wild value cannot drag away, and distances in their units."""

import math
from typing import Annotated

from pydantic import Field

from stream_dm.columns import Array
from stream_dm.jit import inline
from stream_dm.models.moments import NO_SPREAD, add_to_moments, moments_at

HalfLife = Annotated[int, Field(ge=50, le=10**12, description="The learned rows after which a row weighs half.")]

SETTLED = 16
"""The weight from which a variance is used."""
FURTHEST_PULL = 6.0
"""In standard deviations."""


@inline
def standardised(gap: float, variance: float, weight: float) -> float:
    """A constant has no spread to divide by, so a step away from it counts by how long it has held."""
    if variance > NO_SPREAD:
        return gap / math.sqrt(variance)
    return math.copysign(2 * math.sqrt(weight), gap) if gap * gap > NO_SPREAD else 0.0


@inline
def standard_score(moments: Array, x: Array, j: int) -> float:
    """NaN if the feature is missing or too new."""
    weights, means, variances = moments_at(moments, 0, len(x))
    if weights[j] < SETTLED or x[j] != x[j]:
        return math.nan
    # A variance from few rows makes large scores commoner.
    return standardised(x[j] - means[j], variances[j], weights[j]) * float(1 - 2 / weights[j])


@inline
def add_tamed(moments: Array, x: Array, keep: float, scratch: Array) -> None:
    weights, means, variances = moments_at(moments, 0, len(x))
    for j in range(len(x)):
        gap, scratch[j] = x[j] - means[j], x[j]
        if gap * gap > FURTHEST_PULL**2 * variances[j] and variances[j] > NO_SPREAD and weights[j] >= SETTLED / 2:
            scratch[j] = means[j] + math.copysign(FURTHEST_PULL * math.sqrt(variances[j]), gap)
    add_to_moments(moments, 0, scratch, 1.0, keep)
