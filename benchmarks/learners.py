"""Each learner beside its counterparts in MOA and river: test-then-train accuracy, and speed in CPU time.

Learners with random parts or other defaults cannot give the same answers, so accuracies stand beside the ratios.
It runs on elec2. `--all` adds the accuracies on eleven more data sets, which takes river several minutes.
"""

import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from river import cluster, datasets, ensemble, forest, linear_model, naive_bayes, preprocessing, tree
from river.datasets import synth

from benchmarks.harness import Ratio, data_folder, measure_call, peer_classpath, print_ratios, print_table, run
from stream_dm.models.base import Feature, ModelInput
from stream_dm.models.registry import ALGORITHMS
from stream_dm.operators.base import Batch, Operator, Times

MOA = "nz.ac.waikato.cms.moa:moa:2024.07.0"
STEP_ROWS = 16_384


@dataclass(frozen=True)
class Peers:
    river: Callable[[], Any] | None = None
    moa: tuple[str, ...] = ()
    goal: float | None = None


def _ten_trees(kind: Callable[..., Any]) -> Callable[[], Any]:
    return lambda: kind(tree.HoeffdingTreeClassifier(), n_models=10, seed=1)


LEARNERS = {
    "naive_bayes": Peers(naive_bayes.GaussianNB, ("bayes.NaiveBayes",), 3),
    "hoeffding_tree": Peers(tree.HoeffdingTreeClassifier, ("trees.HoeffdingTree",), 3),
    "boosting": Peers(_ten_trees(ensemble.AdaBoostClassifier), ("meta.OzaBoost", "meta.BOLE"), 5),
    "bagging": Peers(_ten_trees(ensemble.BaggingClassifier), ("meta.OzaBag",), 5),
    "random_forest": Peers(lambda: forest.ARFClassifier(seed=1), ("meta.AdaptiveRandomForest -s 10",), 5),
    "linear": Peers(
        lambda: preprocessing.StandardScaler() | linear_model.SoftmaxRegression(), ("functions.SGD -o LOGLOSS",), 3
    ),
    "gradient_boosting": Peers(),
    "lda": Peers(),
    "qda": Peers(),
}


def read_csv(name: str) -> pa.RecordBatch:
    table = pyarrow.csv.read_csv(data_folder() / f"{name}.csv.gz")
    # Like MOA, no learner is timed on reading the text of a label.
    label = pc.equal(table.column(-1), pc.max(table.column(-1)))
    return table.set_column(table.num_columns - 1, "label", label).combine_chunks().to_batches()[0]


def collect(*concepts: Iterable[Any], each: int = 5000) -> pa.RecordBatch:
    pairs = itertools.chain(*(itertools.islice(concept, each) for concept in concepts))
    return pa.RecordBatch.from_pylist([{str(name): x[name] for name in x} | {"label": y} for x, y in pairs])


def data_sets() -> dict[str, pa.RecordBatch]:
    return {
        "elec2": read_csv("elec2"),
        "weather": read_csv("weather"),
        "phishing": collect(datasets.Phishing()),
        "bananas": collect(datasets.Bananas()),
        "segments": collect(datasets.ImageSegments()),
        "shuttle": collect(datasets.Shuttle(), each=20_000),
        "sea": collect(*(synth.SEA(variant, noise=0.1, seed=variant) for variant in range(4))),
        "agrawal": collect(*(synth.Agrawal(function, seed=function) for function in (0, 2, 4, 6))),
        "sine": collect(*(synth.Sine(function, seed=function) for function in range(4))),
        "stagger": collect(*(synth.STAGGER(function, seed=function) for function in range(3))),
        "plane": collect(synth.Hyperplane(seed=1, mag_change=0.001), each=20_000),
        "rbf": collect(synth.RandomRBFDrift(1, 1, n_classes=4, change_speed=0.0001), each=20_000),
    }


def make_ours(name: str, rows: pa.RecordBatch) -> Operator:
    names, algorithm = rows.schema.names, ALGORITHMS[name]
    features = tuple(Feature(column, column) for column in names if column != "label")
    source = ModelInput(rows.schema, features, label="label" if "label" in names else None, outputs=frozenset())
    return algorithm.build(algorithm.parameters.parse({}), source)


def run_ours(model: Operator, rows: pa.RecordBatch) -> Operator:
    for start in range(0, rows.num_rows, STEP_ROWS):
        part = rows.slice(start, STEP_ROWS)
        model.step([Batch.derived(part, np.zeros(part.num_rows, np.int64), Times())], lambda *_: None)
    return model


def our_rate(name: str, rows: pa.RecordBatch) -> float:
    models = [make_ours(name, rows) for _ in range(7)]
    untrained = iter(models)
    return rows.num_rows / measure_call(lambda: run_ours(next(untrained), rows), repeats=len(models))[0].cpu


def run_river(make: Callable[[], Any], rows: pa.RecordBatch) -> tuple[float, float]:
    """The accuracy and the rows a second."""
    pairs = list(zip(rows.drop_columns("label").to_pylist(), rows["label"].to_pylist(), strict=True))

    def test_then_train() -> int:
        model, right = make(), 0
        for x, y in pairs:
            right += model.predict_one(x) == y
            model.learn_one(x, y)
        return right

    cost, right = measure_call(test_then_train)
    return right / len(pairs), len(pairs) / cost.cpu


def run_moa(learners: list[str], rows: pa.RecordBatch) -> dict[str, tuple[float, ...]]:
    """Each learner's accuracy and rows a second."""
    lines = ["@relation rows", *(f"@attribute {name} numeric" for name in rows.schema.names[:-1])]
    lines += ["@attribute label {" + ",".join(map(str, rows["label"].unique().to_pylist())) + "}", "@data"]
    lines += [",".join(map(str, row.values())) for row in rows.to_pylist()]
    with tempfile.TemporaryDirectory() as folder:
        (arff := Path(folder) / "rows.arff").write_text("\n".join(lines) + "\n")
        program = Path(__file__).with_name("MoaLearners.java")
        output = run(["java", "-cp", peer_classpath("moa", MOA), program, arff, *learners])
    return dict(zip(learners, (tuple(map(float, line.split())) for line in output.splitlines()), strict=True))


def kmeans_ratio(rows: pa.RecordBatch) -> Ratio:
    points = rows.to_pylist()

    def assign_then_learn() -> None:
        model = cluster.KMeans(n_clusters=5, seed=1)
        for x in points:
            model.predict_one(x)
            model.learn_one(x)

    theirs = len(points) / measure_call(assign_then_learn)[0].cpu
    return Ratio("kmeans", "river", our_rate("kmeans", rows), theirs, goal=20)


def main() -> None:
    sets = data_sets() if "--all" in sys.argv else {"elec2": read_csv("elec2")}
    elec2 = sets["elec2"]
    moa = run_moa([learner for peers in LEARNERS.values() for learner in peers.moa], elec2)
    accuracies, ratios = [], []

    def add_accuracies(name: str, figures: list[float]) -> None:
        accuracies.append([name, *(f"{100 * figure:.1f}" for figure in [*figures, np.mean(figures)])])

    for name, peers in LEARNERS.items():
        statistics = [run_ours(make_ours(name, rows), rows).statistics() for rows in sets.values()]
        if not accuracies:
            add_accuracies("repeat last label", [figures["repeat_last_accuracy"] for figures in statistics])
        add_accuracies(name, [figures["accuracy"] for figures in statistics])
        if peers.river:
            river = list(map(functools.partial(run_river, peers.river), sets.values()))
            add_accuracies("  river", [accuracy for accuracy, _ in river])
            ours = our_rate(name, elec2)
            results = {"river": river[0]} | {f"MOA {learner}": moa[learner] for learner in peers.moa}
            for peer, (accuracy, rate) in results.items():
                note = f"accuracy {statistics[0]['accuracy']:.1%} against {accuracy:.1%}"
                ratios.append(Ratio(name, peer, ours, rate, peers.goal, note))
    ratios.append(kmeans_ratio(elec2.drop_columns("label")))
    print_table("Test-then-train accuracy, %", ["Learner", *sets, "mean"], accuracies)
    print_ratios("Speed on elec2, from memory", ratios)


if __name__ == "__main__":
    main()
