"""Takes a step's work key by key, so that a key's large state is fetched into the cache once and not for each row."""

import numpy as np

from stream_dm.columns import Array

_LARGE_STATE, _CACHED_BYTES, _MANY_VISITS = 2 << 10, 1 << 20, 16


def grouping_pays(visits: int, slots: int, state_bytes: int) -> bool:
    """Whether the slots' states are large, do not fit in the cache together, and are each visited often."""
    return slots > 1 and visits >= _MANY_VISITS * slots and state_bytes >= max(_CACHED_BYTES, _LARGE_STATE * slots)


def slot_order(owners: Array, slots: int) -> Array:
    """The stable permutation that sorts `owners`, which are below `slots`."""
    # Narrow integers sort in linear time.
    return np.argsort(owners.astype(np.min_scalar_type(slots)), kind="stable")


def inverse(order: Array) -> Array:
    """The permutation that undoes this one."""
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return back
