"""Forecast errors beside river's, speed over many sensors, and k-means inertia beside scikit-learn's."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from river import datasets, time_series

from benchmarks.harness import measure_call, peer_python, print_table, run
from stream_dm.columns import Array
from stream_dm.models.base import Feature, ModelInput
from stream_dm.models.registry import ALGORITHMS
from stream_dm.operators.base import Batch, Operator, Times
from stream_dm.options import HOUR

SENSORS = 100_000
WARM_STEPS, TIMED_STEPS = 40, 32
BATCH_KMEANS = """
import sys, numpy
from sklearn.cluster import KMeans
print(KMeans(int(sys.argv[2]), n_init=10, random_state=0).fit(numpy.load(sys.argv[1])).inertia_)
"""


def build(name: str, schema: pa.Schema, **parameters: object) -> Operator:
    features = tuple(Feature(column, column) for column in schema.names if column != "sensor")
    source = ModelInput(schema, features, keys=("sensor",) if "sensor" in schema.names else ())
    return ALGORITHMS[name].build(ALGORITHMS[name].parameters.parse(parameters), source)


def feed(model: Operator, rows: pa.RecordBatch, time: int = 0) -> pa.RecordBatch:
    return model.step([Batch.derived(rows, np.full(rows.num_rows, time), Times())], lambda *_: None).rows


def bundled_series() -> dict[str, tuple[Array, int]]:
    """The values and the season."""
    return {
        "airline passengers": (np.array([y for _, y in datasets.AirlinePassengers()], float), 12),
        "water flow": (np.array([y for _, y in datasets.WaterFlow()], float), 24),
    }


def forecast_errors(values: Array, season: int, horizon: int) -> tuple[float, float, float, float]:
    """From the third season on: the mean absolute error of ours, river's and the naive forecast, and our coverage.

    River's is the better of two settings: that of its documentation, and one that follows the level closely.
    """
    rows = pa.record_batch({"value": values})
    out = feed(build("forecast", rows.schema, season=season, horizon=horizon), rows)
    truth, made = values[2 * season :], slice(2 * season - horizon + 1, len(values) - horizon + 1)
    ours, lower, upper = (out[name].to_numpy(zero_copy_only=False)[made] for name in ("forecast", "lower", "upper"))
    theirs = []
    for gains in ((0.3, 0.1, 0.6), (0.9, 0.01, 0.1)):
        model, forecasts = time_series.HoltWinters(*gains, seasonality=season, multiplicative=True), []
        for row, value in enumerate(values):
            forecasts.append(model.forecast(horizon)[-1] if row > season else np.nan)
            model.learn_one(value)
        theirs.append(np.abs(truth - forecasts[made]).mean())
    naive = np.abs(truth - values[season:-season]).mean()
    return np.abs(truth - ours).mean(), min(theirs), naive, np.mean((lower <= truth) & (truth <= upper))


def speed(name: str, **parameters: object) -> tuple[str, ...]:
    """Every sensor reports once in each step, in a new order each time."""
    random = np.random.default_rng(0)
    names = pa.array([f"sensor-{number}" for number in range(SENSORS)])
    model, seconds = build(name, pa.schema({"sensor": pa.string(), "value": pa.float64()}), **parameters), 0.0
    for step in range(WARM_STEPS + TIMED_STEPS):
        values = random.normal(20 + 5 * np.sin(step * np.pi / 12), size=SENSORS)
        rows = pa.record_batch({"sensor": names.take(random.permutation(SENSORS)), "value": values})
        cost, _ = measure_call(lambda: feed(model, rows, step * HOUR))  # noqa: B023
        seconds += cost.cpu if step >= WARM_STEPS else 0
    settings = ", ".join(f"{key} => {value!r}" for key, value in parameters.items())
    return f"{name}({settings})", f"{SENSORS * TIMED_STEPS / seconds:,.0f}", f"{model.state_bytes() / SENSORS:,.0f}"


def inertia(k: int, width: int, spread: float) -> tuple[object, ...]:
    """Over the second half of a stationary stream, which scikit-learn fits as a batch."""
    random = np.random.default_rng(k)
    points = random.normal(random.uniform(-10, 10, (k, width))[random.integers(0, k, 40_000)], spread)
    rows = pa.record_batch({f"x{j}": column for j, column in enumerate(points.T)})
    ours = np.sum(feed(build("kmeans", rows.schema, k=k), rows)["distance"][20_000:].to_numpy() ** 2)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "points.npy", points[20_000:])
        theirs = float(run([peer_python("scikit-learn", "scikit-learn"), "-c", BATCH_KMEANS, path, str(k)]))
    return k, width, spread, f"{ours / theirs - 1:+.1%}"


def main() -> None:
    errors = [
        (name, horizon, *(f"{figure:.3f}" for figure in forecast_errors(values, season, horizon)))
        for name, (values, season) in bundled_series().items()
        for horizon in (1, 3, 12)
    ]
    headings = "Series", "Horizon", "stream-dm", "river's Holt-Winters", "Seasonal naive", "95 % band covers"
    print_table("Mean absolute error", headings, errors)
    speeds = speed("forecast"), speed("forecast", season=24), speed("drift"), speed("drift", method="page_hinkley")
    print_table(f"{SENSORS:,} sensors from memory (goal: 3,000,000 rows/s)", ("Model", "Rows/s", "Bytes each"), speeds)
    excess = [inertia(*case) for case in ((3, 2, 1), (10, 10, 1), (25, 4, 0.5), (6, 3, 30))]
    print_table("k-means (goal: within 5 %)", ("k", "Features", "Spread", "Inertia over scikit-learn's"), excess)


if __name__ == "__main__":
    main()
