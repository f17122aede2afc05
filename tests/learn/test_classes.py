import pickle

import numpy as np
import pyarrow as pa
import pytest
from river import checks, datasets, evaluate, metrics, preprocessing

from stream_dm import learn
from stream_dm.learn.growing import OPEN_ROWS
from tests.models.driving import CLASSIFIERS, numbers, run

CLASSES = {
    name: getattr(learn, name.upper() if name.endswith("da") else name.title().replace("_", "")) for name in CLASSIFIERS
}


def sample(rows=400):
    random = np.random.default_rng(3)
    label = random.random(rows) < 0.4
    features = {
        "amount": pa.array(random.normal(2 * label), mask=random.random(rows) < 0.1),
        "flag": random.random(rows) < 0.3 + 0.4 * label,
        "shop": np.where(label & (random.random(rows) < 0.5), "a", random.choice(list("abc"), rows)),
    }
    return pa.table(features), label


def one_by_one(model, rows, labels):
    chances = []
    for x, y in zip(rows, labels, strict=True):
        chances.append(model.predict_proba_one(x).get(True, np.nan))
        model.learn_one(x, y)
    return chances


@pytest.mark.parametrize(
    "name", [name if name == "linear" else pytest.param(name, marks=pytest.mark.soak) for name in CLASSES]
)
def test_passes_rivers_estimator_checks(name):
    checks.check_estimator(CLASSES[name]())


@pytest.mark.parametrize("name", CLASSES)
def test_rows_and_batches_give_what_sql_gives(name):
    table, label = sample()
    expected = numbers(run(name, {**table.to_pydict(), "label": label})["probability"])
    np.testing.assert_array_equal(one_by_one(CLASSES[name](), table.to_pylist(), label), expected)
    model = CLASSES[name]()
    first = model.score_then_learn(table[:150], label[:150])
    second = pickle.loads(pickle.dumps(model)).score_then_learn(table[150:], pa.array(label[150:]))
    np.testing.assert_array_equal(numbers(pa.concat_tables([first, second])["True"]), expected)


def test_works_in_progressive_validation_and_pipelines():
    model = preprocessing.StandardScaler() | learn.Boosting()
    assert evaluate.progressive_val_score(datasets.Phishing(), model, metrics.ROCAUC()).get() > 0.93
    assert evaluate.progressive_val_score(datasets.ImageSegments(), learn.LDA(), metrics.Accuracy()).get() > 0.85


def test_arrays_give_arrays_with_a_column_for_each_class():
    x = np.random.default_rng(1).normal(size=(600, 2))
    y = np.where(x[:, 0] > 0.5, "high", np.where(x[:, 0] < -0.5, "low", "middle"))
    model = learn.QDA()
    assert model.predict_many(x[:2]).tolist() == [None, None]
    chances = model.score_then_learn(x, y)
    assert np.isnan(chances[0]).all()
    np.testing.assert_allclose(chances[1:].sum(axis=1), 1)
    assert np.mean(np.array(model.classes)[chances[300:].argmax(axis=1)] == y[300:]) > 0.9
    assert model.predict_many([[3, 0], [-3, 0]]).tolist() == ["high", "low"]
    assert model.predict_one({0: 3.0}) == "high"


def test_a_feature_that_comes_later_was_missing_before():
    table, label = sample()
    rows = table.to_pylist()
    for row in rows[:100]:
        row["flag"] = row["shop"] = None
    expected = numbers(run("naive_bayes", {**pa.Table.from_pylist(rows).to_pydict(), "label": label})["probability"])
    np.testing.assert_array_equal(one_by_one(learn.NaiveBayes(), rows, label), expected)


def test_a_feature_that_comes_too_late_is_warned_of():
    model = learn.Linear()
    model.learn_many(*sample(OPEN_ROWS + 1))
    with pytest.warns(UserWarning, match="first appear after 1,000 rows"):
        model.learn_one({"new": 1.0}, True)


def test_weights_and_missing_labels():
    table, label = sample()
    by_class, by_row = learn.Linear(class_weight={True: 5}), learn.Linear()
    by_class.learn_many(pa.concat_tables([table, table]), [*label.tolist(), *[None] * len(label)])
    for x, y in zip(table.to_pylist(), label, strict=True):
        by_row.learn_one(x, y, w=5 if y else 1)
        by_row.learn_one(x, None)
    assert by_class.predict_proba_many(table) == by_row.predict_proba_many(table)


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(ValueError, match="Did you mean models"):
        learn.Boosting(model=3)
    model, (table, label) = learn.Linear(), sample()
    model.learn_many(table, label)
    before = model.describe()
    for x, y, message in [
        ({"amount": "much"}, True, "was a number"),
        ({"shop": 3}, True, "both text and numbers"),
        ({"items": [1]}, True, "is a list"),
        ({"amount": 1}, "maybe", "were booleans"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.learn_one(x, y)
    with pytest.raises(ValueError, match="400 rows and y has 3"):
        model.learn_many(table, label[:3])
    assert model.describe() == before
