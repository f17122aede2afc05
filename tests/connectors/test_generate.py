import time
from statistics import mean

import pytest

from stream_dm.errors import UsageError
from stream_dm_connectors.generate.datasets import DATASETS, PLANTED
from tests.connectors.reading import drain, listed, source_for


def events(url):
    return [record["_fields"] for record in drain(source_for(url), 10_000)[0]]


@pytest.mark.parametrize("name", DATASETS)
def test_rows_depend_only_on_seed_and_number(name):
    url = f"generate://{name}?rows=300"
    whole = drain(source_for(url))[0]
    assert len(whole) == 300
    assert drain(source_for(url), 7)[0] == whole
    assert drain(source_for(url, seed=1))[0] != whole
    assert drain(source_for(url, source_for(url).read(100, 0, ()).positions))[0] == whole[100:]


def test_a_paced_stream_is_live_never_early_and_repeats_its_times():
    source = source_for("generate://sensors", rate=50)
    fetch = source.read(1000, 1, ())
    records = listed(fetch.records)
    assert source.live
    assert records[-1]["_fields"]["ts"].timestamp() <= time.time()
    assert listed(source_for("generate://sensors", rate=50).reread(fetch.positions)) == records


def test_fraud_is_rare_and_dear():
    rows = events("generate://transactions?rows=20000")
    frauds = [row["amount"] for row in rows if row["is_fraud"]]
    assert 100 < len(frauds) < 400
    assert mean(frauds) > 4 * mean(row["amount"] for row in rows)


def test_faults_are_rare():
    assert 0 < sum(row["vibration"] > 2 for row in events("generate://sensors?rows=40000")) < 200


def test_planted_sets_are_frequent():
    baskets = [row["items"] for row in events("generate://baskets?rows=5000&keys=500")]
    assert all(len(set(items)) == len(items) > 0 for items in baskets)
    for planted, share in PLANTED.items():
        assert mean(set(planted) <= set(items) for items in baskets) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("url", "hint"), [("sensor", "Did you mean sensors"), ("sensors?row=1", "Did you mean rows")])
def test_mistakes_name_the_fix(url, hint):
    with pytest.raises(UsageError, match=hint):
        source_for(f"generate://{url}")
