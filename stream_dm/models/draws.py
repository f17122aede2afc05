"""Random numbers as pure functions of a seed and a count, so that a replay draws the same ones."""

from typing import Annotated

import numpy as np
from pydantic import Field

from stream_dm.jit import inline

Seed = Annotated[int, Field(ge=0, lt=2**63, description="Chooses the random draws.")]


@inline
def mixed(first: int, second: int) -> int:
    """52 well-mixed bits, which a float64 holds exactly. The constants are those of SplitMix64."""
    bits = np.uint64(first) * np.uint64(0xD1342543DE82EF95) + np.uint64(second + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12))  # type: ignore[return-value]


@inline
def uniform(seed: int, count: int) -> float:
    """Strictly between 0 and 1."""
    return (mixed(seed, count) + 0.5) * 2.0**-52


@inline
def poisson(seed: int, count: int, mean: float, never: float) -> int:
    """For small means. `never` is the chance of 0, exp(-mean)."""
    term, left = never, uniform(seed, count) - never
    events = 0
    while left > 0 and term > 1e-18:
        events += 1
        term *= mean / events
        left -= term
    return events
