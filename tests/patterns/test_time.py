from datetime import timedelta

import pytest

from stream_dm.operators.base import Times
from tests.patterns.driver import ENDED, Driver, rows_of, tuples


def miner(size, slide, lag=0):
    size, slide = (timedelta(microseconds=int(n[:-2])) if isinstance(n, str) else n for n in (size, slide))
    return Driver("frequent_itemsets", rows_of([["a"]]).schema, lag, size=size, slide=slide)


def step(driver, times, clock, now=None):
    """Sends one basket at each time, and returns each report's end and rows."""
    moment = ENDED if clock is None else Times(clock, now or clock, now or clock)
    rows = rows_of([["a"]] * len(times), times, driver.operator.schema.field("itemset").type.value_type)
    return [(end, frequency) for _, end, _, frequency, _ in tuples(driver.step(rows, moment))]


def test_the_clock_closes_a_slide_without_another_row():
    driver = miner("10us", "10us")
    assert step(driver, [1, 2], clock=9) == []
    assert step(driver, [], clock=10) == [(10, 2)]
    assert step(driver, [], clock=500) == []
    assert driver.times.clock == 500
    assert step(driver, [], clock=None) == []


def test_silence_closes_only_windows_that_hold_rows():
    driver = miner("20us", "10us")
    assert step(driver, [1, 2], clock=3, now=1000) == [(10, 2), (20, 2)]
    assert step(driver, [15, 31, 32], clock=40) == [(30, 1), (40, 2)]
    assert driver.late == [15]


def test_a_slide_without_rows_waits_for_proof_that_the_input_goes_on():
    driver = miner("30us", "10us")
    assert step(driver, [1], clock=100) == [(10, 1)]
    assert driver.times.clock == 19
    assert step(driver, [100], clock=101) == [(20, 1), (30, 1)]
    assert step(driver, [], clock=None) == [(110, 1)]


def test_a_late_row_counts_in_its_open_windows_and_is_a_dead_letter():
    driver = miner("30us", "10us")
    assert step(driver, [25, 5, 21, 35], clock=None) == [(30, 3), (40, 3)]
    assert driver.late == [5]


def test_a_long_gap_costs_nothing():
    assert step(miner("2us", "1us"), [0, 10**15], clock=None) == [(1, 1), (2, 1), (10**15 + 1, 1)]


def test_the_clock_waits_for_the_last_report_only_while_one_is_owed():
    driver = miner(4, 2)
    assert step(driver, [1, 2], clock=50) == [(2, 2)]
    assert driver.times.clock == 49
    assert step(driver, [60], clock=90) == []
    assert driver.times.clock == 59
    assert step(driver, [], clock=None) == [(60, 3)]


def test_the_end_of_input_does_not_repeat_a_report():
    assert step(miner(4, 2), [1, 2, 3, 4], clock=None) == [(2, 2), (4, 4)]


@pytest.mark.parametrize(("lag", "expected"), [(-1, [(10, 2), (20, 1)]), (7, [(10, 1), (20, 1), (30, 1)])])
def test_a_window_result_counts_in_the_slide_that_it_sums_up(lag, expected):
    assert step(miner("10us", "10us", lag), [5, 10, 20], clock=None) == expected
    assert step(miner(2, 2, lag), [5, 10, 20], clock=None) == [(10, 2), (20, 2)]
