import numpy as np
import pytest

from stream_dm.models.adwin import ADWIN_CELLS, adwin_add


def changes(values):
    state = np.zeros(ADWIN_CELLS)
    return [(row, found) for row, value in enumerate(values) if (found := adwin_add(state, 0, value, 0.002))]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e6, 1e12)])
def test_finds_a_rise_and_a_fall_in_any_units(scale, shift):
    values = np.random.default_rng(1).normal(np.repeat([0, 1, 0], 3000))
    found = changes(values * scale + shift)
    rises, falls = ([row for row, way in found if way == wanted] for wanted in (1, -1))
    assert 3000 < rises[0] < 3200
    assert 6000 < falls[0] < 6200


def test_is_quiet_while_nothing_changes():
    assert changes(1.0 * (np.random.default_rng(2).random(50_000) < 0.2)) == []
    assert changes(np.full(1000, 0.1)) == []
