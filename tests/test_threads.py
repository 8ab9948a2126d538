import threading

from hypothesis import given
from hypothesis import strategies as st

from bitexp.threads import parallel_map, prefetched, spans


@given(st.lists(st.integers(), max_size=30), st.integers(1, 9))
def test_maps_and_spans_keep_every_item_in_order(items, size):
    assert parallel_map(str, items) == list(prefetched(str, items)) == list(map(str, items))
    assert [item for span in spans(len(items), size) for item in items[span]] == items


def test_the_next_item_is_prepared_while_the_current_one_is_in_use():
    prepared = [threading.Event() for _ in range(3)]
    results = prefetched(lambda event: event.set(), prepared)
    next(results)
    assert prepared[1].wait(30) and not prepared[2].is_set()
