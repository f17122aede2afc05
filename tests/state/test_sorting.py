import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from stream_dm.state.packing import Packed
from stream_dm.state.sorting import sort_order


@given(
    st.sampled_from([b"", b"card-", b"x" * 45, b"x" * 60]),
    st.lists(st.binary(max_size=12) | st.text("\0ab", max_size=70).map(str.encode), max_size=60),
)
def test_equals_a_stable_sort(prefix, tails):
    strings = [prefix + tail for tail in tails]
    data, offsets = Packed.of_binary(pa.array(strings, pa.binary()))
    order = sort_order(Packed(data.copy(), offsets))
    assert order.tolist() == sorted(range(len(strings)), key=strings.__getitem__)
