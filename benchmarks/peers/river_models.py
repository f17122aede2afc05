"""One of river's models over the rows of a JSON file held in memory. Prints its answer, wall and CPU seconds."""

import json
import sys
import time
from pathlib import Path

from river import anomaly, cluster, ensemble, forest, linear_model, naive_bayes, preprocessing, tree


def accuracy(model, rows, labels):
    right = 0
    for x, y in zip(rows, labels, strict=True):
        right += model.predict_one(x) == y
        model.learn_one(x, y)
    return right / len(rows)


def each_answer(model, ask, rows):
    answers = []
    for x in rows:
        answers.append(ask(x))
        model.learn_one(x)
    return answers


MODELS = {
    "naive_bayes": naive_bayes.GaussianNB,
    "hoeffding_tree": tree.HoeffdingTreeClassifier,
    "boosting": lambda: ensemble.AdaBoostClassifier(tree.HoeffdingTreeClassifier(), n_models=10, seed=1),
    "bagging": lambda: ensemble.BaggingClassifier(tree.HoeffdingTreeClassifier(), n_models=10, seed=1),
    "random_forest": lambda: forest.ARFClassifier(seed=1),
    "linear": lambda: preprocessing.StandardScaler() | linear_model.SoftmaxRegression(),
    "kmeans": lambda: cluster.KMeans(n_clusters=5, seed=1),
    # These trees need features between 0 and 1.
    "half_space_trees": lambda: preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=1),
}

name, file = sys.argv[1:]
model, rows = MODELS[name](), json.loads(Path(file).read_text())
labels = [row.pop("label") for row in rows if "label" in row]
wall, cpu = time.perf_counter(), time.process_time()
if labels:
    answer = accuracy(model, rows, labels)
else:
    answer = each_answer(model, model.predict_one if name == "kmeans" else model.score_one, rows)
print(json.dumps([answer, time.perf_counter() - wall, time.process_time() - cpu]))
