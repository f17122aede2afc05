"""Half-space trees (Tan, Ting and Liu, 2011): random cuts, and a count of the recent rows in each region.

The cuts are made in standard units, so every key shares them and nothing needs scaling. Counts fade by half after
each window. An empty region says no more the further out it lies, so the distance beyond the cuts is added.
"""

import math
from typing import NamedTuple

import numpy as np
from pydantic import Field

from stream_dm.columns import Array
from stream_dm.jit import kernel
from stream_dm.models.base import ModelInput
from stream_dm.models.draws import Seed
from stream_dm.models.grain import add_to_grain, grain_cells, steadied
from stream_dm.models.moments import add_to_moments
from stream_dm.models.outliers.standard import add_tamed, is_flicker, standard_score
from stream_dm.models.outliers.verdict import JUDGE_CELLS, DetectorParameters, detector, judge_reading, numeric_encoder
from stream_dm.models.rowwise import RowwiseModel, cells, observe

# A key's block: the judge, the moments, the grain, and each tree's counts.
# Node 1 is the root; node n has 2n and 2n + 1.
_ROWS, _MOMENTS = JUDGE_CELLS, JUDGE_CELLS + 1
# In standard deviations: how far from the mean the first cut may lie, and where the distance starts to count.
_FIRST_CUT, _REACH, _CORE = 2.0, 6.0, 2.0
_FEW_ROWS = 4.0


class HalfSpaceTrees(NamedTuple):
    limit: float
    window: int
    depth: int
    features: Array
    cuts: Array
    """Both by tree and inner node."""
    z: Array
    steady: Array


class HalfSpaceTreesParameters(DetectorParameters):
    """Flags a row that falls where few recent rows fell, judged by random trees."""

    models: int = Field(10, ge=1, le=100, description="The number of trees.")
    depth: int = Field(8, ge=1, le=12, description="The cuts from a tree's root to a leaf.")
    window: int = Field(250, ge=50, le=10**12, description="The learned rows after which the counts are halved.")
    seed: Seed = 0


def build_half_space_trees(parameters: HalfSpaceTreesParameters, source: ModelInput) -> RowwiseModel:
    encoder = numeric_encoder(source)
    features, cuts = _random_trees(parameters, encoder.width)
    model = HalfSpaceTrees(
        parameters.limit, parameters.window, parameters.depth, features, cuts, *np.zeros((2, encoder.width))
    )
    return detector(source, encoder, model)


def _random_trees(parameters: HalfSpaceTreesParameters, width: int) -> tuple[Array, Array]:
    """A node cuts its region in half along one feature."""
    # Only this generator promises the same draws in every release of NumPy, and saved counts depend on them.
    random = np.random.RandomState(divmod(parameters.seed, 2**32))
    nodes = np.arange(2**parameters.depth)
    features = random.randint(width, size=(parameters.models, len(nodes)), dtype=np.int64)
    cuts = np.take_along_axis(random.uniform(-_FIRST_CUT, _FIRST_CUT, (parameters.models, width)), features, axis=1)
    steps = np.full(cuts.shape, _REACH / 2)
    for up in range(parameters.depth - 1, 0, -1):
        same = (features[:, nodes >> up] == features) & (nodes >> up > 0)
        cuts += same * steps * np.where(nodes >> (up - 1) & 1, 1, -1)
        steps /= 1 + same
    return features, cuts


@cells.of(HalfSpaceTrees)
def _cells(model: HalfSpaceTrees, state: Array) -> int:
    return _MOMENTS + 3 * len(model.z) + grain_cells(len(model.z)) + 2 * int(model.cuts.size)


@observe.of(HalfSpaceTrees)
def _observe(model: HalfSpaceTrees, state: Array, row: Array, time: int, learn: bool, out: Array) -> None:
    moments, grain = state[_MOMENTS:], state[_MOMENTS + 3 * len(row) :]
    counts, x = grain[grain_cells(len(row)) :], steadied(grain, row, model.steady)
    flicker = is_flicker(grain, x, moments[len(x) :], moments[2 * len(x) :], 1)
    outside, present = 0.0, False
    for j in range(len(x)):
        z = standard_score(moments, x, j)
        model.z[j] = z if z == z else 0.0
        outside = max(outside, abs(model.z[j]) - _CORE)
        present |= z == z
    if present:
        sparseness = _walk(model, counts, learn)
        if state[_ROWS] >= 4 * _FEW_ROWS:
            judge_reading(state, math.sqrt(sparseness + min(outside, 1e30) ** 2), model.limit, learn, out, flicker)
    if not learn:
        return
    add_to_grain(grain, x)
    keep = 1 - 0.5 / model.window
    if flicker:
        add_to_moments(moments, 0, x, 1.0, keep)
    else:
        add_tamed(moments, x, keep, model.z)
    state[_ROWS] += present
    if present and state[_ROWS] % model.window == 0:
        for node in range(2 * model.cuts.size):
            counts[node] = counts[node] / 2 if counts[node] > 1e-9 else 0.0


@kernel
def _walk(model: HalfSpaceTrees, counts: Array, learn: bool) -> float:
    """The mean over the trees of how far the log density at `model.z` is below the most it could be."""
    total, size = 0.0, 2 << model.depth
    for tree in range(len(model.cuts)):
        features, cuts, own = model.features[tree], model.cuts[tree], counts[tree * size :]
        rows, node, volume, density = own[1] + 1, np.uint64(1), float(size >> 1), 1.0
        # The density is read where the rows run out, as the counts below that are mostly chance.
        enough = True
        own[1] += learn
        for _ in range(model.depth):
            node = node + node + np.uint64(model.z[np.uint64(features[node])] > cuts[node])
            volume *= 0.5
            density = (own[node] + 0.5) / volume if enough else density
            enough &= own[node] >= _FEW_ROWS
            own[node] += learn
        total += math.log(rows / density)
    return max(total / len(model.cuts), 0.0)
