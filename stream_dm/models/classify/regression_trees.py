"""Boosted regression trees of fixed depth, grown from histograms of a weighted sample."""

import math
from typing import NamedTuple

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.classify.sample import FEATURES, LABEL, WEIGHT
from stream_dm.models.classify.scores import sigmoid
from stream_dm.models.draws import mixed, uniform

# Node n has the children 2n and 2n + 1, from the root at 1. A leaf has its curvature in place of a feature.
FEATURE, _THRESHOLD, _MISSING_RIGHT, VALUE, NODE_CELLS = range(5)
CURVATURE = FEATURE
RIDGE = 2.0

_MAX_EDGES = 254
_MISSING = 255
_PICKS = 1024
_LARGEST_STEP = 4.0
_LEAST_CURVATURE = 0.5
_LEAST_GAIN = 1e-3
_FEATURE_SHARE = 0.6
_GAIN, _FEATURE, _BIN, _RIGHT = range(4)


class Workspace(NamedTuple):
    """Scratch for growing trees. Columns and rows are those of the sample."""

    depth: int
    rate: float
    picks: Array
    edges: Array
    edge_counts: Array
    bins: Array
    margins: Array
    slopes: Array
    """Each row's weighted gradient and curvature."""
    nodes: Array
    sums: Array
    histogram: Array
    splits: Array


def make_workspace(width: int, rows: int, depth: int, rate: float) -> Workspace:
    return Workspace(
        depth=depth,
        rate=rate,
        picks=np.zeros(_PICKS),
        edges=np.zeros((width, _MAX_EDGES)),
        edge_counts=np.zeros(width, np.int64),
        bins=np.zeros((width, rows), np.uint8),
        margins=np.zeros(rows),
        slopes=np.zeros((rows, 2)),
        nodes=np.zeros(rows, np.uint16),
        sums=np.zeros((2 << depth, 2)),
        histogram=np.zeros((1 << depth, _MISSING + 1, 2)),
        splits=np.zeros((1 << depth, 4)),
    )


@inline
def descend(state: Array, tree: int, node: int, x: Array) -> int:
    at = tree + node * NODE_CELLS
    value = x[np.uint64(np.int64(state[np.uint64(at + FEATURE)]))]
    if value != value:
        return 2 * node + int(state[at + _MISSING_RIGHT])
    return 2 * node + int(value > state[np.uint64(at + _THRESHOLD)])


@kernel
def bin_sample(work: Workspace, sample: Array, rows: int) -> None:
    """Cuts each feature at quantiles of the sample. A row's bin is the number of edges below its value."""
    stride = FEATURES + len(work.edges)
    for j in range(len(work.edges)):
        picked, wanted = 0, min(rows, _PICKS)
        for pick in range(wanted):
            value = sample[pick * rows // wanted * stride + FEATURES + j]
            if value == value:
                at, picked = picked, picked + 1
                while at and work.picks[at - 1] > value:
                    work.picks[at], at = work.picks[at - 1], at - 1
                work.picks[at] = value
        edges, count, passed = work.edges[j], 0, 0
        for pick in range(picked - 1):
            passed += 1
            if passed * _MAX_EDGES >= picked and work.picks[pick] < work.picks[pick + 1] and count < _MAX_EDGES:
                edges[count], count, passed = (work.picks[pick] + work.picks[pick + 1]) / 2, count + 1, 0
        work.edge_counts[j] = count
        for row in range(rows):
            value, below = sample[row * stride + FEATURES + j], 0
            for shift in range(7, -1, -1):
                probe = below + (1 << shift)
                below = probe if (probe <= count) & (edges[min(probe, _MAX_EDGES) - 1] < value) else below
            work.bins[j, row] = below if value == value else _MISSING


@kernel
def fit_trees(work: Workspace, sample: Array, rows: int, label: int, trees: Array, seed: int) -> None:
    """Fills `trees` with a model of the log-odds of `label`. The first tree's unused node 0 holds the base odds."""
    stride, size = FEATURES + len(work.edges), NODE_CELLS << work.depth + 1
    positive = negative = 0.5
    for row in range(rows):
        if sample[row * stride + LABEL] == label:
            positive += sample[row * stride + WEIGHT]
        else:
            negative += sample[row * stride + WEIGHT]
    trees[VALUE] = base = math.log(positive / negative)
    for row in range(rows):
        work.margins[row] = base
    for tree in range(0, len(trees), size):
        work.sums[1, 0] = work.sums[1, 1] = 0
        for row in range(rows):
            chance, weight = sigmoid(work.margins[row]), sample[row * stride + WEIGHT]
            work.slopes[row, 0] = weight * ((sample[row * stride + LABEL] == label) - chance)
            work.slopes[row, 1] = weight * chance * (1 - chance)
            work.sums[1, 0] += work.slopes[row, 0]
            work.sums[1, 1] += work.slopes[row, 1]
            work.nodes[row] = 1
        for level in range(work.depth):
            _split_level(work, rows, 1 << level, trees[tree : tree + size], mixed(seed, tree + level))
        for node in range(1, 2 << work.depth):
            step = work.sums[node, 0] / (work.sums[node, 1] + RIDGE)
            trees[tree + node * NODE_CELLS + VALUE] = work.rate * min(max(step, -_LARGEST_STEP), _LARGEST_STEP)
            if node >> work.depth:
                trees[tree + node * NODE_CELLS + CURVATURE] = work.sums[node, 1]
        for row in range(rows):
            work.margins[row] += trees[tree + np.int64(work.nodes[row]) * NODE_CELLS + VALUE]


@kernel
def _split_level(work: Workspace, rows: int, first: int, tree: Array, seed: int) -> None:
    """Splits the nodes from `first` to twice that. One with no useful split sends all its rows left."""
    width, splits, histogram = len(work.edges), work.splits, work.histogram
    for node in range(first, 2 * first):
        splits[node, _GAIN], splits[node, _FEATURE], splits[node, _BIN], splits[node, _RIGHT] = (
            _LEAST_GAIN,
            0,
            _MISSING,
            0,
        )
        for part in range(2):
            work.sums[2 * node, part], work.sums[2 * node + 1, part] = work.sums[node, part], 0.0
    wanted = math.ceil(_FEATURE_SHARE * width)
    for j in range(width):
        if uniform(seed, j) * (width - j) >= wanted:
            continue
        wanted -= 1
        for node in range(first, 2 * first):
            for slot in range(-1, work.edge_counts[j] + 1):
                histogram[node, slot, 0] = histogram[node, slot, 1] = 0
        bins = work.bins[j]
        for row in range(rows):
            at, into, gradient, curvature = work.nodes[row], bins[row], work.slopes[row, 0], work.slopes[row, 1]
            histogram[at, into, 0] += gradient
            histogram[at, into, 1] += curvature
        for node in range(first, 2 * first):
            _try_feature(work, node, j)
    for node in range(first, 2 * first):
        j, edge, at = int(splits[node, _FEATURE]), int(splits[node, _BIN]), node * NODE_CELLS
        tree[at + FEATURE], tree[at + _MISSING_RIGHT] = j, splits[node, _RIGHT]
        tree[at + _THRESHOLD] = work.edges[j, edge] if edge < work.edge_counts[j] else np.inf
    for row in range(rows):
        at = work.nodes[row]
        into = work.bins[np.uint32(splits[at, _FEATURE]), row]
        right = splits[at, _RIGHT] > 0 if into == _MISSING else into > splits[at, _BIN]
        work.nodes[row] = 2 * at + right


@inline
def _try_feature(work: Workspace, node: int, j: int) -> None:
    histogram, gradient, curvature = work.histogram[node], work.sums[node, 0], work.sums[node, 1]
    unsplit = gradient * gradient / (curvature + RIDGE)
    for turn in range(2 if histogram[_MISSING, 1] > 0 else 1):
        left_gradient, left_curvature = turn * histogram[_MISSING, 0], turn * histogram[_MISSING, 1]
        for edge in range(work.edge_counts[j] + 1):
            left_gradient += histogram[edge, 0]
            left_curvature += histogram[edge, 1]
            right_gradient, right_curvature = gradient - left_gradient, curvature - left_curvature
            gain = left_gradient**2 / (left_curvature + RIDGE) + right_gradient**2 / (right_curvature + RIDGE)
            if gain - unsplit > work.splits[node, _GAIN] and min(left_curvature, right_curvature) >= _LEAST_CURVATURE:
                work.splits[node, _GAIN], work.splits[node, _FEATURE] = gain - unsplit, j
                work.splits[node, _BIN] = edge
                # With none missing here, a later missing value follows the heavier side.
                work.splits[node, _RIGHT] = (
                    turn == 0 if histogram[_MISSING, 1] > 0 else right_curvature > left_curvature
                )
                work.sums[2 * node, 0], work.sums[2 * node, 1] = left_gradient, left_curvature
                work.sums[2 * node + 1, 0], work.sums[2 * node + 1, 1] = right_gradient, right_curvature
